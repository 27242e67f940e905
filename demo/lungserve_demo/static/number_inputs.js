// Apply a typed number only on change: the 8 of 85 would move the band's low bound down to 8.
const isNumber = ({ target }) => target.type === "number";
addEventListener("input", (event) => isNumber(event) && event.isTrusted && event.stopPropagation(), true);
addEventListener("change", (event) => isNumber(event) && event.target.dispatchEvent(new Event("input", { bubbles: true })), true);
