"""The page's layout and event handlers. No handler runs a model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import gradio as gr

from lungserve import Card, Failure, Prediction
from lungserve.inference.thresholds import DEFAULT_OPERATING_POINT
from lungserve_demo.gradio_adapter import Block
from lungserve_demo.rendering import read_static_file, render_template
from lungserve_demo.sessions import Session, SessionStore
from lungserve_gateway.outputs.display_names import format_classes
from lungserve_gateway.outputs.heatmap import get_key_frame

Updates = dict[Block, Any]

_MAX_STAGE_COUNT = 4
_MODALITIES = [("Detect", "auto"), ("X-ray", "xray"), ("CT", "ct"), ("Ultrasound", "ultrasound")]
_OPERATING_POINTS = {DEFAULT_OPERATING_POINT: "Leave undecided", "screening": "Always decide"}
# The handlers are too fast to need a queue. `always_last` never drops a slider's final value.
_EVENT_OPTIONS: dict[str, Any] = {
    "queue": False,
    "api_visibility": "private",
    "show_progress": "hidden",
    "trigger_mode": "always_last",
}


class _StagePanel(NamedTuple):
    """`sliders` set the low and the high bound of the stage's band."""

    column: gr.Column
    bar: gr.HTML
    sliders: tuple[gr.Slider, gr.Slider]


class Page:
    """The browser holds the key of its session, and sends it with each event."""

    def __init__(
        self, sessions: SessionStore, header: str, drop_zone: str, cards: Iterable[Card]
    ) -> None:
        self._sessions = sessions
        self.blocks = gr.Blocks(title="lungserve", analytics_enabled=False)
        with self.blocks:
            self._build_layout(header, drop_zone, cards)
            self._bind_events()

    def _build_layout(self, header: str, drop_zone: str, cards: Iterable[Card]) -> None:
        names = (name for card in cards for stage in card.stages for name in stage.bands)
        labels = {name: name.capitalize() for name in names} | _OPERATING_POINTS
        _create_html(header, "number_inputs.js")
        with gr.Row(elem_id="inputs"):
            with gr.Column(scale=3, min_width=300):
                self._drop_zone = _create_html(drop_zone, "drop_zone.js")
            with gr.Column(scale=2, min_width=300, elem_id="choices"):
                self._modality = gr.Radio(_MODALITIES, value="auto", label="Modality")
                self._operating_point = gr.Radio(
                    [(label, name) for name, label in labels.items()],
                    value=DEFAULT_OPERATING_POINT,
                    label="Hard cases",
                )
        self._key = gr.Textbox(visible=False)
        with gr.Column(elem_id="outputs"):
            self._table = _create_html(script="table.js")
            self._banner = _create_html(render_template("empty", is_expired=False))
            self._views = _create_html()
            self._frame = _create_slider("Frame", 1, 2**20, visible=False, elem_id="frame")
            with gr.Row(elem_id="stages"):
                self._stages = [_create_stage_panel() for _ in range(_MAX_STAGE_COUNT)]
            self._card = _create_html()

    def _bind_events(self) -> None:
        outputs: list[Block] = [self._key, self._table, self._banner, self._views, self._frame]
        for panel in self._stages:
            outputs += [panel.column, panel.bar, *panel.sliders]
        outputs.append(self._card)

        def bind(event: Callable[..., Any], control: Block, action: Callable[..., Updates]) -> None:
            def handle_event(key: str, value: object) -> Updates:
                session = self._sessions.get(key)
                return action(session, value) if session else self._clear_outputs(key)

            # Gradio's preprocessing raises on an emptied box or a number out of range.
            event(handle_event, [self._key, control], outputs, preprocess=False, **_EVENT_OPTIONS)

        self._drop_zone.upload(
            self._open_session, self._operating_point, outputs, **_EVENT_OPTIONS
        ).success(None, js="() => document.body.classList.remove('busy')", api_visibility="private")
        self._table.select(self._select_row, self._key, outputs, **_EVENT_OPTIONS)
        bind(self._operating_point.change, self._operating_point, self._set_operating_point)
        bind(self._frame.input, self._frame, self._select_frame)
        for stage_index, panel in enumerate(self._stages):
            for bound_index, slider in enumerate(panel.sliders):
                bind(slider.input, slider, partial(self._set_threshold, stage_index, bound_index))
        # Only the browser still has the files, so it uploads them again.
        self._modality.change(
            None,
            self._modality,
            js="detail => { dispatchEvent(new CustomEvent('lungserve-modality', {detail})); }",
            api_visibility="private",
        )

    def _open_session(self, operating_point: str, event: gr.EventData) -> Updates:
        if not (session := self._sessions.get(event.key)):
            return self._clear_outputs(event.key) | {self._key: ""}
        session.operating_point = operating_point
        return self._show_result(session) | {self._key: session.key}

    def _select_row(self, key: str, event: gr.EventData) -> Updates:
        if not (session := self._sessions.get(key)):
            return self._clear_outputs(key)
        session.selected_index = int(event.row) % len(session.results)
        return self._show_result(session)

    def _set_operating_point(self, session: Session, operating_point: str) -> Updates:
        session.operating_point, session.thresholds = operating_point, {}
        return self._show_decision(session)

    def _select_frame(self, session: Session, number: int | None) -> Updates:
        if not isinstance(result := session.get_selected_result(), Prediction):
            return self._show_result(session)
        return self._show_frame(session, result, min(max(int(number or 1), 1), result.frames) - 1)

    def _set_threshold(
        self, stage_index: int, bound_index: int, session: Session, percent: int | None
    ) -> Updates:
        result = session.get_selected_result()
        if percent is None or isinstance(result, Failure) or stage_index >= len(result.bands):
            return self._show_decision(session)
        name, value = result.card.stages[stage_index].name, min(max(percent / 100, 0), 1)
        band = result.bands[name]
        # A bound that would cross the other moves it too.
        bounds = (min(band.low, value), value) if bound_index else (value, max(band.high, value))
        session.thresholds.setdefault(result.modality, {})[name] = bounds
        updates = self._show_decision(session)
        # The user may have dragged this slider further since the event.
        del updates[self._stages[stage_index].sliders[bound_index]]
        return updates

    def _clear_outputs(self, expired_key: str = "") -> Updates:
        hidden: list[Block] = [self._frame, *(panel.column for panel in self._stages)]
        updates: Updates = {block: gr.update(visible=False) for block in hidden}
        updates |= dict.fromkeys((self._table, self._views, self._card), "")
        return updates | {self._banner: render_template("empty", is_expired=bool(expired_key))}

    def _show_result(self, session: Session) -> Updates:
        updates = self._clear_outputs() | self._show_decision(session)
        if isinstance(result := session.get_selected_result(), Prediction):
            index = result.frame_scores.index(get_key_frame(result))
            updates |= self._show_frame(session, result, index)
            updates[self._card] = render_template("card_details", prediction=result)
            if result.frames > 1:
                label = "Slice" if result.form == "volume" else "Frame"
                updates[self._frame] = gr.update(
                    visible=True, label=label, maximum=result.frames, value=index + 1
                )
        return updates

    def _show_frame(self, session: Session, prediction: Prediction, index: int) -> Updates:
        html = render_template("views", session=session, prediction=prediction, index=index)
        return {self._views: html}

    def _show_decision(self, session: Session) -> Updates:
        """Update all that depends on the thresholds."""
        result = session.get_selected_result()
        updates: Updates = {
            self._table: render_template("table", session=session),
            self._banner: render_template("banner", result=result),
        }
        if isinstance(result, Prediction):
            for panel, stage in zip(self._stages, result.card.stages, strict=False):
                band, (low, high) = result.bands[stage.name], panel.sliders
                low_label = f"Call it {format_classes(stage.negative)} under (%)"
                high_label = f"Call it {format_classes(stage.positive)} from (%)"
                updates[panel.column] = gr.update(visible=True)
                updates[panel.bar] = render_template("stage", prediction=result, stage=stage)
                updates[low] = gr.update(label=low_label, value=round(100 * band.low))
                updates[high] = gr.update(label=high_label, value=round(100 * band.high))
        return updates


def _create_html(value: str = "", script: str | None = None) -> gr.HTML:
    source = read_static_file(script) if script else None
    return gr.HTML(value, js_on_load=source, apply_default_css=False, elem_classes="fragment")


def _create_slider(label: str, minimum: int, maximum: int, **options: Any) -> gr.Slider:
    return gr.Slider(
        minimum, maximum, step=1, label=label, buttons=[], elem_classes="slider", **options
    )


def _create_stage_panel() -> _StagePanel:
    with gr.Column(visible=False, min_width=300, elem_classes="stage-panel") as column:
        bar = _create_html()
        sliders = _create_slider("Low", 0, 100), _create_slider("High", 0, 100)
    return _StagePanel(column, bar, sliders)
