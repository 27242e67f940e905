"""The SCU: sends each object of the outbox with C-STORE, until the PACS has stored it."""

import logging
from pathlib import Path

from pydicom import uid
from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from lungserve.utils.backoff import compute_backoff
from lungserve_gateway.pacs import pynetdicom_patches as patches
from lungserve_gateway.pacs import work_queue
from lungserve_gateway.pacs.metrics import PacsMetrics
from lungserve_gateway.pacs.settings import PacsSettings
from lungserve_gateway.pacs.spool import Spool

logger = logging.getLogger(__name__)

_MAX_BACKOFF_S = 30
_DUPLICATE_SOP_INSTANCE = 0x0111
# One presentation context for each pair, so that the PACS can accept any subset.
_PRESENTATION_CONTEXTS = [
    build_context(sop_class, syntax)
    for sop_class in (uid.EnhancedSRStorage, uid.SecondaryCaptureImageStorage)
    for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
]


class StorageScu:
    def __init__(self, settings: PacsSettings, spool: Spool, metrics: PacsMetrics) -> None:
        self._spool, self._metrics = spool, metrics
        self._destination, self._tls = settings.destination, settings.tls
        self._entity = patches.create_application_entity(settings.ae_title)

    def run(self) -> None:
        queue, retry_index = self._spool.queues["outbox"], 0
        while name := queue.get():
            if not (association := self._request_association()):
                queue.release(name)
                queue.put(name)
                delay_s = compute_backoff(retry_index, work_queue.INITIAL_BACKOFF_S, _MAX_BACKOFF_S)
                queue.closed.wait(delay_s)
                retry_index += 1
                continue
            retry_index = 0
            while name:
                is_sent = self._send_file(association, self._spool.root / "outbox" / name)
                queue.release(name, retry=not is_sent)
                name = queue.get(block=False) if association.is_established else None
            association.release()

    def _request_association(self) -> Association | None:
        destination = self._destination
        try:
            association = self._entity.associate(
                destination.host,
                destination.port,
                _PRESENTATION_CONTEXTS,
                destination.ae_title,
                tls_args=(self._tls.scu, destination.host) if self._tls else None,
                evt_handlers=[
                    (evt.EVT_CONN_OPEN, patches.configure_socket),
                    (evt.EVT_CONN_OPEN, patches.disable_request_polling),
                ],
            )
        except OSError, ValueError:
            cause = "has a host name that does not resolve"
        else:
            if association.is_established:
                return association
            if association.is_rejected:
                cause = f"rejects the association: register the AE title {self._entity.ae_title}"
            elif association.rejected_contexts:
                cause = "accepts neither Enhanced SR nor Secondary Capture"
            else:
                cause = "cannot be reached" + (", or TLS failed" if self._tls else "")
        logger.warning("%s %s. Results stay in the spool.", destination, cause)
        self._metrics.deliveries.labels("unreachable").inc()
        return None

    def _send_file(self, association: Association, file: Path) -> bool:
        """Return whether `file` has left the outbox."""
        try:
            status = association.send_c_store(file).get("Status")
            if status == _DUPLICATE_SOP_INSTANCE or (
                status is not None and code_to_category(status) in ("Success", "Warning")
            ):
                file.unlink()
                self._metrics.deliveries.labels("delivered").inc()
                return True
            cause = "no response" if status is None else f"status 0x{status:04X}"
        except FileNotFoundError:
            return True
        except ValueError:
            cause = "it does not accept the SOP class"
        except Exception as error:
            cause = type(error).__name__
        logger.warning("%s did not store %s: %s.", self._destination, file.name, cause)
        self._metrics.deliveries.labels("refused").inc()
        return False
