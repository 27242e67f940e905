"""Audits for shortcut learning: predictions that depend on the hospital, not on the lungs."""

from collections.abc import Iterator, Mapping
from functools import partial

from lungserve.model_card import Card
from lungserve_training.evaluation.audit.sample import CHANCE_AUC, is_above_chance
from lungserve_training.evaluation.leave_one_site_out import (
    UNSEEN_SITE_MINIMUMS,
    get_metrics_by_site,
)
from lungserve_training.evaluation.report.schema import (
    Estimate,
    Estimates,
    Finding,
    GroupMetrics,
    Level,
)
from lungserve_training.evaluation.selection import UNNAMED_SOURCE, count_training_patients

# A shortcut explains an AUC if it reaches this fraction of the model's margin over chance.
_EXPLAINED_FRACTION = 0.5
_OCCLUSION_VERDICTS: dict[Level, str] = {
    "distrust": "Much of its AUC remains without the lungs, so that AUC is no evidence that the "
    "model detects disease.",
    "caution": "Some of its AUC may come from outside the lungs.",
    "fine": "It depends on the centre of the image, though a shortcut may lie there too.",
}


def check_source_baseline(
    pooled: GroupMetrics, sources: Mapping[str, GroupMetrics], source_only_auc: Estimates
) -> Iterator[Finding]:
    check = "Source-only baseline"
    if len(sources) < 2:
        yield Finding(
            check=check,
            level="caution",
            text="All cases have one source, so the metrics say nothing about other hospitals. If "
            "the dataset mixes hospitals or scanners, name them in a source column.",
        )
    for stage, baseline in source_only_auc.items():
        level = _rate_shortcut(baseline, pooled.auc[stage])
        text = f"The source alone gives an AUC of {baseline}; the model has {pooled.auc[stage]}."
        if level != "fine":
            within = [
                f"{name} {group.auc[stage]}"
                for name, group in sources.items()
                if stage in group.auc and group.auc[stage].low is not None
            ]
            text += " The pooled AUC may be confounded by source. " + (
                f"Rely on the AUC within each source: {', '.join(within)}."
                if within
                else "No source has enough positive and negative patients for an AUC of its own."
            )
        yield Finding(check=f"{check}, stage {stage}", level=level, text=text)


def check_occlusion(pooled: GroupMetrics) -> Iterator[Finding]:
    check = "Lung occlusion"
    for stage, occluded in pooled.blacked_out_auc.items():
        level = _rate_shortcut(occluded, pooled.auc[stage])
        verdict = _OCCLUSION_VERDICTS[level] if is_above_chance(pooled.auc[stage]) else ""
        yield Finding(
            check=f"{check}, stage {stage}",
            level=level,
            text=f"With the lungs occluded the model has an AUC of {occluded}, against "
            f"{pooled.auc[stage]} on the original images. {verdict}".strip(),
        )
    if not pooled.blacked_out_auc:
        text = "No stage has both positives and negatives, so this could not be measured."
        yield Finding(check=check, level="caution", text=text)


def check_site_validation(card: Card, sources: Mapping[str, GroupMetrics]) -> Iterator[Finding]:
    check, metrics_by_site = "Leave-one-site-out", get_metrics_by_site(card)
    if not metrics_by_site:
        yield Finding(check=check, level="caution", text="The card records no such validation.")
        return
    for stage in card.stages:
        report = partial(Finding, check=f"{check}, stage {stage.name}")
        results = [
            (name, f"{site} {name.replace('auc', 'AUC')} {values[key]:.2f}", values[key] < minimum)
            for site, values in metrics_by_site.items()
            for name, minimum in UNSEEN_SITE_MINIMUMS.items()
            if (key := f"{stage.name}_{name}") in values
        ]
        measured = {name for name, _, _ in results}
        if failures := [text for _, text, has_failed in results if has_failed]:
            is_internal = set(sources) & set(count_training_patients(card))
            yield report(
                level="distrust" if is_internal else "caution",
                text=f"The recipe failed on a held-out source: {', '.join(failures)}. Metrics on "
                "its training sources will not generalize to a new hospital.",
            )
        elif "auc" in measured or measured >= {"sensitivity", "specificity"}:
            values_text = ", ".join(text for _, text, _ in results)
            yield report(
                level="fine", text=f"The recipe passed on held-out sources: {values_text}."
            )
        else:
            yield report(
                level="caution",
                text="The held-out sources do not cover both its positives and its negatives, so "
                "nothing shows that it generalizes to a new hospital.",
            )


def check_external_sources(card: Card, sources: Mapping[str, GroupMetrics]) -> Iterator[Finding]:
    external = [
        f"{name}, accuracy {group.most_probable['accuracy']}"
        for name, group in sources.items()
        if name not in {UNNAMED_SOURCE, *count_training_patients(card)}
    ]
    yield Finding(
        check="External sources",
        level="fine" if external else "caution",
        text=f"By name, these were not in training: {'; '.join(external)}. They best estimate "
        "performance at a new hospital."
        if external
        else "No source is known to be new to the model. Expect lower metrics at another hospital.",
    )


def _rate_shortcut(shortcut: Estimate, model: Estimate) -> Level:
    model_margin = max(model.value - CHANCE_AUC, 0.1)
    explains_model = shortcut.value - CHANCE_AUC >= _EXPLAINED_FRACTION * model_margin
    if is_above_chance(shortcut):
        return "distrust" if explains_model else "caution"
    return "caution" if explains_model or shortcut.low is None else "fine"
