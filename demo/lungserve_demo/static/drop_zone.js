// Gradio runs this once, with `element` and `trigger` in scope.
const findElement = (selector) => element.querySelector(selector);
// The files, or an example's index. The server keeps no upload, so a retry needs them here.
let lastInput = null;
let modality = "auto";
let sessionKey = "";
let activeRequest = null;

function setStatus(text) {
  findElement("[role=status]").textContent = text;
  // The previous result stays dimmed until page.py has replaced it.
  if (text) document.body.classList.add("busy");
}

function deleteSession() {
  if (sessionKey) navigator.sendBeacon(`page/sessions/${sessionKey}/delete`);
}

function openSession(key) {
  deleteSession();
  sessionKey = key;
  setStatus("");
  findElement("[data-clear]").hidden = !key;
  trigger("upload", { key });
}

function showError(category, text) {
  // Gradio is not notified: a call to an unreachable server would stall its later calls.
  activeRequest?.abort();
  setStatus("");
  findElement("[data-clear]").hidden = false;
  Object.assign(findElement("[role=alert]"), { className: `banner ${category}`, textContent: text, hidden: false });
}

function parseLastLine(text) {
  try {
    return JSON.parse(text.trimEnd().split("\n").pop());
  } catch {
    return {};
  }
}

function submitInput(input) {
  activeRequest?.abort();
  lastInput = input;
  findElement("[role=alert]").hidden = true;
  if (input === null) return openSession("");

  const files = Array.isArray(input) ? input : [];
  const maxBytes = Number(findElement("input").dataset.maxBytes);
  if (files.reduce((sum, file) => sum + file.size, 0) > maxBytes) {
    return showError("rejection", `Not analysed: that is over ${maxBytes / 1e6} MB. Drop fewer or smaller files.`);
  }
  const form = new FormData();
  for (const file of files) form.append("file", file, encodeURIComponent(file.name));

  // fetch() does not report the progress of an upload.
  const request = (activeRequest = new XMLHttpRequest());
  request.upload.onprogress = ({ loaded, total }) =>
    setStatus(loaded < total ? `Uploading… ${Math.floor((100 * loaded) / total)}%` : "Analysing…");
  request.onprogress = () => {
    const { done, total } = parseLastLine(request.responseText.slice(-200));
    if (total > 1) setStatus(`Analysing… ${done} of ${total}`);
  };
  request.onload = request.onerror = () => {
    const { key, error } = parseLastLine(request.responseText);
    if (key) openSession(key);
    else if (error) showError(request.status < 500 ? "rejection" : "outage", error.message);
    else showError("outage", "No result: this page's server cannot be reached. Reload, then try again.");
  };
  request.open("POST", `page/${files.length ? "uploads" : `examples/${input}`}?modality=${modality}`);
  request.send(files.length ? form : null);
  setStatus("Analysing…");
}

async function listFiles(entry) {
  if (entry.isFile) {
    // The directories are often all that distinguishes one patient's IM0001 from another's.
    return [new File([await new Promise((...callbacks) => entry.file(...callbacks))], entry.fullPath.slice(1))];
  }
  const reader = entry.createReader();
  const entries = [];
  // A reader returns 100 entries per call. Hidden directories hold thumbnails and deleted files.
  for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length; ) {
    entries.push(...batch.filter((child) => child.isFile || !child.name.startsWith(".")));
  }
  entries.sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
  return (await Promise.all(entries.map(listFiles))).flat();
}

element.addEventListener("change", ({ target }) => {
  if (target.files.length) submitInput([...target.files]);
  // Otherwise choosing the same file again would fire no event.
  target.value = "";
});
document.addEventListener("click", ({ target }) => {
  const action = target.closest("button")?.dataset ?? {};
  if ("example" in action) submitInput(Number(action.example));
  if ("retry" in action) submitInput(lastInput);
  if ("clear" in action) submitInput(null);
});
// The whole window is a drop target, as the browser would otherwise open the file in this tab.
addEventListener("dragover", (event) => {
  event.preventDefault();
  findElement(".zone").classList.add("ready");
});
addEventListener("dragleave", () => findElement(".zone").classList.remove("ready"));
addEventListener("drop", async (event) => {
  event.preventDefault();
  findElement(".zone").classList.remove("ready");
  const pending = [...event.dataTransfer.items]
    .filter((item) => item.kind === "file")
    .map((item) => (item.webkitGetAsEntry()?.isDirectory ? listFiles(item.webkitGetAsEntry()) : item.getAsFile()));
  try {
    const files = (await Promise.all(pending)).flat();
    if (files.length) submitInput(files);
    else showError("rejection", "Not analysed: that holds no file. Drop files or a directory from this computer.");
  } catch (error) {
    showError("rejection", `Not analysed: the browser cannot read that directory (${error.name}).`);
  }
});
addEventListener("lungserve-modality", ({ detail }) => {
  modality = detail;
  if (lastInput !== null) submitInput(lastInput);
});
addEventListener("pagehide", deleteSession);
