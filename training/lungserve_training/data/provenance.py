"""Credits and licences of the public datasets, and the limitations that models inherit."""

from collections.abc import Sequence

from lungserve.model_card import ROUTER, DataSource, Limitation
from lungserve_training.data.dataset import Example

# The credit and the licence, by the manifest's `source` column.
_PUBLIC_SOURCES = {
    "nih": (
        "NIH Clinical Center. Wang X. et al., ChestX-ray8, CVPR 2017",
        "unrestricted use, attribution requested",
    ),
    "kermany": ("Kermany D.S. et al., Cell 172(5):1122-1131, 2018", "CC BY 4.0"),
    "cohen": (
        "Cohen J.P., Morrison P., Dao L., COVID-19 Image Data Collection, arXiv:2003.11597, 2020",
        "per image; mostly CC BY-NC-SA or not stated",
    ),
    "hannover": (
        "Hannover Medical School. Winther H.B. et al., COVID-19 Image Repository, "
        "doi:10.25835/0090041",
        "CC BY 3.0",
    ),
    "ucsd_covid_ct": (
        "Zhao J., Zhang Y., He X., Xie P., COVID-CT-Dataset, arXiv:2003.13865, 2020",
        "none; the copyright stays with the papers' authors and publishers",
    ),
    "sars_cov_2_ct": (
        "Soares E., Angelov P. et al., SARS-CoV-2 CT-scan dataset, doi:10.1101/2020.04.24.20078584",
        "CC BY-NC-SA 4.0",
    ),
    "pocus": (
        "Born J., Wiedemann N. et al., Applied Sciences 11(2):672, 2021, doi:10.3390/app11020672",
        "per file; mostly CC BY-NC 4.0 or CC BY 4.0",
    ),
    "rsna": (
        "NIH Clinical Center images, relabelled by RSNA and STR radiologists. Shih G. et al., "
        "Radiology: AI 1(1):e180041, 2019; from the COVID-19 Radiography Database, "
        "Chowdhury M.E.H. et al., IEEE Access 8, 2020",
        "any use, with attribution",
    ),
    "covidgr": ("Tabik S. et al., COVIDGR, arXiv:2006.01409", "not stated"),
    "per_covid": ("Bougourzi F. et al., Per-COVID-19, J. Imaging 7(9):189, 2021", "not stated"),
    "ct_cov19": ("The CT-COV19 repository of m2dgithub", "not stated"),
    **dict.fromkeys(
        ("coronacases", "radiopaedia"),
        (
            "Ma J. et al., doi:10.5281/zenodo.3757476; sliced by Fan D.-P. et al., "
            "IEEE TMI 39(8), 2020",
            "CC BY-NC-SA",
        ),
    ),
    "medseg_sirm": ("MedSeg (Jenssen H.B., Sakinis T.), from SIRM cases", "research use"),
    "covid_ct_md": ("Afshar P. et al., COVID-CT-MD, Sci. Data 8:121, 2021", "not stated"),
    "luna": ("Setio A. et al., LUNA16, Med. Image Anal. 42, 2017; from LIDC-IDRI", "CC BY"),
    "camus": ("Leclerc S. et al., CAMUS, doi:10.1109/TMI.2019.2900516", "CC BY-NC-SA 4.0"),
    "usanotai": ("USAnotAI (ftsvd)", "not stated"),
    "thyroid_nodule": ("origin not traced", "MIT"),
    "hc18": ("van den Heuvel T. et al., HC18, 2018", "CC BY 4.0"),
    "ccaus": ("doi:10.17632/d4xt63mgjm.1", "CC BY 4.0"),
    "elazig_kidney": ("Yildirim K. et al., Comput. Biol. Med. 135, 2021", "not stated"),
    "medpix": ("MedPix, US National Library of Medicine", "the contributors keep the copyright"),
    "fracatlas": ("Abedeen I. et al., FracAtlas, Sci. Data 10:521, 2023", "CC BY-NC-SA 4.0"),
    "cdd_cesm": ("Khaled R. et al., CDD-CESM, Sci. Data 9:122, 2022", "CC BY 4.0"),
    "mias_crops": ("probably the Mammographic Image Analysis Society", "research use"),
}
_UNRESTRICTED_SOURCES = {
    *("nih", "kermany", "hannover", "rsna", "luna"),
    *("thyroid_nodule", "hc18", "ccaus", "cdd_cesm"),
}

# These follow from the task, whatever the training data.
_TASK_LIMITATIONS = {
    "xray": Limitation(
        text="Normal means no sign of pneumonia. Early COVID-19 often shows none, and tumours and "
        "other findings are not sought.",
        labels=("normal",),
    ),
    "ct": Limitation(
        text="Non-covid does not mean healthy. Tumours, other pneumonia and other findings are "
        "not sought.",
        labels=("non-covid", "normal"),
    ),
    "ultrasound": Limitation(
        text="Normal means no sign of pneumonia in this view alone. Tumours, pneumothorax and "
        "other findings are not sought.",
        labels=("normal",),
    ),
}
_SOURCE_LIMITATIONS = {
    "hannover": Limitation(
        text="An X-ray cannot confirm the cause of a pneumonia. The choice between covid and "
        "pneumonia may reflect the equipment more than the disease.",
        labels=("covid", "pneumonia", "bacterial", "viral"),
    ),
    "kermany": Limitation(text="The children in the training data had no COVID-19."),
    "ct_cov19": Limitation(
        text="The thresholds for volumes were fitted on a sample of each patient's slices.",
        forms=("volume",),
    ),
    "sars_cov_2_ct": Limitation(
        text="Some patient IDs were inferred, so the test metrics may include a little leakage."
    ),
    "pocus": Limitation(
        text="The ultrasound model was trained on one collection, with 16 COVID-19 patients, and "
        "has not been measured at another hospital.",
        labels=("normal", "abnormal", "pneumonia", "covid"),
    ),
}


def describe_sources(examples: Sequence[Example]) -> tuple[DataSource, ...]:
    descriptions = []
    for name in sorted({example.source for example in examples}):
        patients = [example.patient for example in examples if example.source == name]
        credit, licence = _PUBLIC_SOURCES.get(name, ("", ""))
        descriptions.append(
            DataSource(
                name=name or "unnamed",
                images=len(patients),
                patients=len(set(patients)),
                credit=credit,
                licence=licence,
            )
        )
    return tuple(descriptions)


def describe_intended_use(subject: str | None) -> str:
    if not subject:
        return ""
    return (
        f"Research, and a second opinion on {subject} beside a qualified reader's own. It is not "
        "for diagnosis, triage or ruling out disease. Measure it on a site's own patients first."
    )


def list_known_limitations(model: str, examples: Sequence[Example]) -> tuple[Limitation, ...]:
    sources = {example.source for example in examples}
    limitations = [Limitation(text="A research and second-reader tool, not a medical device.")]
    if sources & (_PUBLIC_SOURCES.keys() - _UNRESTRICTED_SOURCES):
        text = "Like some of its training images, it is for non-commercial research only."
        limitations.append(Limitation(text=text))
    if model != ROUTER:
        limitations.append(_TASK_LIMITATIONS[model])
        limitations += [
            _SOURCE_LIMITATIONS[name] for name in sorted(sources & _SOURCE_LIMITATIONS.keys())
        ]
    return tuple(limitations)
