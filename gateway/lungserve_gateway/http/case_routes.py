"""The routes under /v1/cases."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from lungserve_gateway.history.cases import Case, CaseFilter, CaseList, CaseSearch, CaseUpdate
from lungserve_gateway.history.store import History
from lungserve_gateway.http.schemas import describe_errors


def build_router(history: History) -> APIRouter:
    kinds = ("bad_request", "unauthorized", "forbidden", "not_found", "too_large", "unavailable")
    router = APIRouter(prefix="/v1/cases", tags=["history"], responses=describe_errors(*kinds))

    @router.get("")
    def list_cases(case_filter: Annotated[CaseFilter, Query()]) -> CaseList:
        """The cases that match, newest first."""
        return history.find_cases(case_filter)

    @router.post("/search")
    def search_cases(search: CaseSearch) -> CaseList:
        """Also filters by patient. It is a POST because proxies log URLs, but not bodies."""
        return history.find_cases(search)

    @router.get("/{case_id}")
    def get_case(case_id: str) -> Case:
        return history.get_case(case_id)

    @router.get(
        "/{case_id}/image", response_class=Response, responses={200: {"content": {"image/png": {}}}}
    )
    def get_case_image(case_id: str, heatmap: bool = False) -> Response:
        """The only or the most suspicious frame, downscaled, with or without the heat map."""
        (frame,) = history.get_frames(case_id, key_frame_only=True)
        return Response(frame.heatmap if heatmap else frame.image, media_type="image/png")

    @router.patch("/{case_id}")
    def review_case(case_id: str, update: CaseUpdate) -> Case:
        """Set the confirmed diagnosis, the patient ID, or both. Omitted fields are unchanged."""
        return history.update_case(case_id, update)

    @router.delete("/{case_id}", status_code=204)
    def delete_case(case_id: str) -> None:
        """Delete the case and its images."""
        history.delete_case(case_id)

    return router
