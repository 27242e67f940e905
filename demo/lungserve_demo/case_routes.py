"""The pages of the case history: HTML forms, with images from the API."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError

from lungserve import LungserveError
from lungserve_demo.rendering import render_template
from lungserve_gateway.history.cases import CaseSearch, CaseUpdate
from lungserve_gateway.history.store import History
from lungserve_gateway.http.errors import STATUS_BY_KIND
from lungserve_gateway.outputs.display_names import format_label

_PREFIX = "/page/cases"
_FIELDS = ("diagnosis", "patient")
FormText = Annotated[str, Form()]


def build_router(history: History) -> APIRouter:
    router = APIRouter(prefix=_PREFIX, include_in_schema=False, route_class=_HtmlErrorRoute)

    def render_listing(fields: dict[str, str]) -> Response:
        search = CaseSearch.model_validate(fields)
        return _render_page(
            "cases",
            search=search,
            fields=fields,
            listing=history.find_cases(search),
            labels={label: format_label(label) for label in history.list_labels()},
            retention_days=history.retention_days,
        )

    @router.get("")
    def list_cases(request: Request) -> Response:
        # A form also submits its blank fields.
        return render_listing({name: text for name, text in request.query_params.items() if text})

    # A POST keeps the patient ID out of the browser's history and of proxy logs.
    @router.post("")
    def search_cases(patient: FormText = "", offset: FormText = "0") -> Response:
        return render_listing({"patient": patient, "offset": offset})

    @router.get("/{case_id}")
    def show_case(case_id: str, saved: bool = False) -> Response:
        case = history.get_case(case_id)
        return _render_page("case", case=case, draft=case, is_saved=saved, conflicts=[])

    @router.post("/{case_id}")
    def save_case(
        case_id: str,
        diagnosis: FormText = "",
        patient: FormText = "",
        initial_diagnosis: FormText = "",
        initial_patient: FormText = "",
    ) -> Response:
        """Write only the fields that differ from the values that the form was served with."""
        initial = dict(CaseUpdate(diagnosis=initial_diagnosis or None, patient=initial_patient))
        submitted = dict(CaseUpdate(diagnosis=diagnosis or None, patient=patient))
        changes = {name: submitted[name] for name in _FIELDS if submitted[name] != initial[name]}
        case = history.get_case(case_id)
        conflicts = [
            name for name in changes if getattr(case, name) not in (initial[name], changes[name])
        ]
        if conflicts:
            draft = case.model_copy(update=changes)
            return _render_page(
                "case", 409, case=case, draft=draft, is_saved=False, conflicts=conflicts
            )
        history.update_case(case_id, CaseUpdate(**changes))
        return RedirectResponse(f"{_PREFIX}/{case.id}?saved=1", 303)

    @router.post("/{case_id}/delete")
    def delete_case(case_id: str) -> Response:
        history.delete_case(case_id)
        return RedirectResponse(_PREFIX, 303)

    return router


class _HtmlErrorRoute(APIRoute):
    """Renders an error as a page, where the API would respond with JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                return await default_handler(request)
            except LungserveError as error:
                return _render_page("case_error", STATUS_BY_KIND[error.kind], message=str(error))
            except ValidationError as error:
                first = error.errors()[0]
                message = f"{first['loc'][0]}: {first['msg']}."
                return _render_page("case_error", 400, message=message)

        return handle_request


def _render_page(template: str, status: int = 200, **values: object) -> HTMLResponse:
    return HTMLResponse(render_template(template, prefix=_PREFIX, **values), status)
