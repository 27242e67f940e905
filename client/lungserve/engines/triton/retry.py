"""Failover between replicas, and retries with backoff."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import replace

from lungserve.engines.base import (
    ModelChangedError,
    ModelNotFoundError,
    RequestContext,
    RetryableError,
)
from lungserve.engines.triton.load_balancer import LoadBalancer
from lungserve.engines.triton.replica import Replica
from lungserve.errors import DeadlineError, OverloadedError, ServerError
from lungserve.utils.backoff import compute_backoff

_INITIAL_BACKOFF_S, _MAX_BACKOFF_S = 0.02, 1.0
# A healthy replica can exceed a shorter timeout, so such an attempt proves no fault.
_MIN_ATTEMPT_S = 0.1
_TRANSIENT_ERRORS = (OverloadedError, RetryableError, DeadlineError)
# A replica that raised one of these is alive, and may answer the next attempt.
_LIVE_REPLICA_ERRORS = (OverloadedError, ModelChangedError)


def call_with_retry[T](
    attempt: Callable[[Replica, RequestContext], T],
    balancer: LoadBalancer,
    key: str,
    context: RequestContext,
    failover_timeout_s: float = math.inf,
) -> T:
    """Try each replica in turn. After a round with a transient error, back off and repeat.

    While another replica could answer, an attempt gets half of the remaining time, and at most
    `failover_timeout_s`. A replica that exceeds that is ejected.
    """
    retry_deadline = min(context.deadline, time.monotonic() + context.retry_timeout_s)
    round_index = 0
    while True:
        errors: list[ServerError] = []
        replicas = balancer.order_replicas(key)
        for replica in replicas:
            has_live_alternative = any(isinstance(error, _LIVE_REPLICA_ERRORS) for error in errors)
            if has_live_alternative and balancer.is_ejected(replica):
                continue
            timeout_s = context.remaining_s
            if replica is not replicas[-1] or has_live_alternative:
                timeout_s = min(timeout_s / 2, failover_timeout_s)
            try:
                result = attempt(replica, replace(context, deadline=time.monotonic() + timeout_s))
            except (*_TRANSIENT_ERRORS, ModelNotFoundError, ModelChangedError) as error:
                errors.append(error)
                if isinstance(error, DeadlineError) and timeout_s >= _MIN_ATTEMPT_S:
                    balancer.eject(replica, key)
            else:
                balancer.restore(replica, key)
                return result
        if changes := [error for error in errors if isinstance(error, ModelChangedError)]:
            raise changes[-1]
        transient = [error for error in errors if isinstance(error, _TRANSIENT_ERRORS)]
        overloads = [error for error in errors if isinstance(error, OverloadedError)]
        if overloads and not context.is_bulk:
            retry_deadline = min(
                retry_deadline, time.monotonic() + context.overload_retry_timeout_s
            )
        max_backoff_s = retry_deadline - time.monotonic() - _MIN_ATTEMPT_S
        if not transient or max_backoff_s <= 0:
            raise (overloads or transient or errors)[-1]
        backoff_s = compute_backoff(round_index, _INITIAL_BACKOFF_S, _MAX_BACKOFF_S)
        time.sleep(min(backoff_s * random.uniform(0.5, 1), max_backoff_s))
        round_index += 1
