"""Rejects a DICOM image whose header rules out a frontal chest, before any pixel is decoded."""

import re

from pydicom import Dataset

from lungserve.errors import NotApplicableError
from lungserve.imaging.dicom.attributes import get_frame_item, get_numbers, get_strings


def _split_terms(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UNSUPPORTED_MODALITIES = _split_terms("ECG ES IO IVUS MG MR NM OP OPT PT PX SM XA")

# Terms of BodyPartExamined (PS3.16 Annex L) and their usual variants. Others pass, because sites
# also write free text in their own language.
_DISTANT_BODY_PARTS = _split_terms("""
    HEAD HEADNECK BRAIN CEREBELLUM CEREBHEMISPHERE CIRCLEOFWILLIS INTRACRANIAL SKULL SCALP SELLA
    FACE CHEEK EYE EYELID CORNEA ORBIT OPTICCANAL EAR IAC MASTOID NOSE SINUS SINUSES ZYGOMA
    JAW MANDIBLE MAXILLA TMJ MOUTH TONGUE PAROTID SUBMANDIBULAR FONTANEL
    NECK CAROTID CCA ICA ECA LARYNX PHARYNX PHARYNXLARYNX NASOPHARYNX HYPOPHARYNX THYROID
    PARATHYROID BREAST SPINE SPINALCORD CSPINE CTSPINE TSPINE TLSPINE LSPINE LSSPINE SSPINE LUMBAR
    CERVICALSPINE THORACICSPINE LUMBARSPINE SACRUM COCCYX SIJOINT
    EXTREMITY UPPERLIMB UPPEREXTREMITY SHOULDER ACJOINT CLAVICLE SCAPULA ARM UPPERARM HUMERUS
    ELBOW FOREARM RADIUS ULNA RADIUSULNA WRIST HAND FINGER THUMB JOINT
    LOWERLIMB LOWEREXTREMITY HIP BUTTOCK GLUTEAL LEG THIGH FEMUR KNEE PATELLA POPLITEALFOSSA
    LOWERLEG CALF TIBIA FIBULA TIBIAFIBULA ANKLE CALCANEUS FOOT TOE
    FEMORALA FEMORALV POPLITEALA POPLITEALV SAPHENOUSV CFA CFV SFA SFV GSV
    PELVIS ABDOMENPELVIS PELVISLOWEXTREMT LOWERTRUNK ILIUM INGUINAL PERINEUM BLADDER
    BLADDERURETHRA URETER URETHRA UPRURINARYTRACT PROSTATE PENIS SCROTUM TESTIS EPIDIDYMIS
    UTERUS CERVIX ENDOMETRIUM OVARY VAGINA VULVA PLACENTA GESTSAC AMNIOTICFLUID
    ENDORECTAL ENDOVAGINAL ENDOVASCULAR ENDOESOPHAGEAL
    KIDNEY ADRENAL RENALA LIVER GALLBLADDER BILEDUCT BILIARYTRACT COMMONBILEDUCT PANCREAS SPLEEN
    STOMACH DUODENUM JEJUNUM ILEUM SMALLINTESTINE LARGEINTESTINE APPENDIX COLON SIGMOID RECTUM
    ANUSRECTUMSIGMD ABDOMINALAORTA RETROPERITONEUM CORONARYARTERY KUB
""")
# Code meanings of CID 4030 and CID 4031 that differ from those terms after `_normalize_terms`.
_DISTANT_BODY_PARTS |= _split_terms("""
    ACROMIOCLAVICULAR ANUS CAROTIDARTERY CERVICOTHORACICSPINE CIRCLEWILLIS CRANIALVENOUSSYSTEM
    FACIAL ILIACORFEMORALARTERY INTERNALAUDITORYCANAL LIVERBILIARY LUMBOSACRALSPINE NASAL ORBITAL
    PANCREATICDUCT PANCREATICDUCTBILEDUCTSYSTEMS PARANASALSINUS PELVISLOWEREXTREMITIES RENALARTERY
    SACROCOCCYGEALSPINE SACROILIAC SELLATURCICA SESAMOIDFOOT TARSAL TEMPOROMANDIBULAR
    THORACOLUMBARSPINE UPPERURINARYTRACT UTERUSFALLOPIANTUBES VERTEBRALCOLUMNCRANIUM
""")
_EXCLUDED_BODY_PARTS = {
    # A cardiac CT's field of view omits the outer lungs. A cardiac radiograph does not.
    "CT": _DISTANT_BODY_PARTS | {"ABDOMEN", "HEART"},
    # Lungs are often scanned with the abdominal preset.
    "US": _DISTANT_BODY_PARTS | {"HEART", "LVENTRICLE", "RVENTRICLE", "LATRIUM", "RATRIUM"},
    "other": _DISTANT_BODY_PARTS | {"ABDOMEN"},
}
# Value 3 of an ultrasound's ImageType (PS3.3 C.8.5.6.1.1), without spaces. ABDOMINAL, SMALL PARTS
# and TTE are absent because lungs are often scanned with those presets.
_EXCLUDED_ULTRASOUND_EXAMS = _split_terms("""
    BREAST ENDOCAVITARY ENDORECTAL ENDOVAGINAL EPICARDIAL FETALHEART GYNECOLOGY HEART INTRACARDIAC
    INTRAVASCULAR NEONATALHEAD OBSTETRICAL OPHTHALMIC PELVIC RETROPERITONEAL SCROTAL TEE THYROID
    TRANSCRANIAL
""")

_FILLER = re.compile(
    r"\b(AND|BONES?|ENTIRE|GLAND|LEFT|MUSCLE|OF|REGION|RIGHT|STRUCTURE)\b|(?<=\w{3}) JOINT|[^A-Z]"
)
_LATERAL_VIEW = re.compile(r"\b(LL|RL|LAT|LLAT|RLAT|LLD|RLD)\b|(?<![A-Z])LATERAL|DECUB")
_OBLIQUE_VIEW = re.compile(r"\b([LR][LAP]O|OBL)\b|OBLIQUE")
_OTHER_VIEW = re.compile(
    "^(AXIAL|SAGITTAL|TANGENTIAL)$|CRANIO-?CAUDAL|CAUDO-?CRANIAL|OCCLUSAL|PARIET|PLANT|SUBMENT"
)
# Views of CID 4010 as SNOMED CT and SNOMED RT codes, for a CodeMeaning in another language.
_LATERAL_VIEW_CODES = _split_terms("""
    399067008 R-102CD 399173006 R-10236 399198007 R-10232 399352003 R-10228 399260004 R-10224
    30730003 G-A145
""")
_OBLIQUE_VIEW_CODES = _split_terms("""
    399182000 R-102C1 399184004 R-10238 399236003 R-10234 399135007 R-10220 399356000 R-40985
    399006002 R-10212 399038007 R-10210 399312000 R-10208 399059000 R-10216 399160007 R-10204
    260427002 R-40783 260426006 R-40782
""")


def check_applicable(header: Dataset, modality_code: str, sop_class_name: str) -> None:
    """Raise `NotApplicableError`, naming the attribute, if the models cannot classify the image."""
    if modality_code in _UNSUPPORTED_MODALITIES:
        raise NotApplicableError(f"has modality {modality_code}, not X-ray, CT or ultrasound.")
    intent = get_strings(header, "PresentationIntentType")
    if "FOR PROCESSING" in intent or "For Processing" in sop_class_name:
        raise NotApplicableError(
            "is a FOR PROCESSING image, which holds raw detector values. "
            "Use the FOR PRESENTATION image of the same exposure."
        )
    _check_body_part(header, modality_code)
    if modality_code != "US":
        _check_view(header, modality_code)
    elif exams := _EXCLUDED_ULTRASOUND_EXAMS & _normalize_terms(get_strings(header, "ImageType")):
        raise NotApplicableError(
            f"is marked as {min(exams).lower()} ultrasound (ImageType), not as lung ultrasound."
        )


def _check_body_part(header: Dataset, modality_code: str) -> None:
    excluded = _EXCLUDED_BODY_PARTS.get(modality_code, _EXCLUDED_BODY_PARTS["other"])
    if modality_code == "US":
        excluded |= _EXCLUDED_ULTRASOUND_EXAMS
    regions = get_frame_item(header, 0, "FrameAnatomySequence").get("AnatomicRegionSequence") or []
    names_by_attribute = {
        "BodyPartExamined": get_strings(header, "BodyPartExamined"),
        "AnatomicRegionSequence": [_get_region_name(region) for region in regions],
    }
    for attribute, names in names_by_attribute.items():
        # An image of several parts, such as CHEST\ABDOMEN, needs only one that is not excluded.
        if (parts := _normalize_terms(names)) and parts <= excluded:
            raise NotApplicableError(
                f"has the body part {min(parts)} ({attribute}). Only the chest is supported."
            )


def _get_region_name(region: Dataset) -> str:
    """Return the standard meaning of a coded region, because CodeMeaning may be translated."""
    value, meaning = (" ".join(get_strings(region, key)) for key in ("CodeValue", "CodeMeaning"))
    if meaning in ("CHEST", "THORAX", "LUNG"):
        return meaning
    # Imported late, because loading the code tables takes longer than a prediction.
    from pydicom.sr.codedict import codes
    from pydicom.sr.coding import Code

    code = Code(value, "SCT" if value.isdigit() else "SRT", meaning)
    known_regions = codes.cid4030.concepts.values()
    return next((known.meaning.upper() for known in known_regions if known == code), meaning)


def _check_view(header: Dataset, modality_code: str) -> None:
    is_radiograph = modality_code in ("CR", "DX", "RG")
    position = " ".join(get_strings(header, "ViewPosition"))
    views = [("ViewPosition", position, "")] + [
        (
            "ViewCodeSequence",
            *(" ".join(get_strings(item, key)) for key in ("CodeMeaning", "CodeValue")),
        )
        for item in header.get("ViewCodeSequence") or []
    ]
    for attribute, text, code in views:
        if code in _OBLIQUE_VIEW_CODES or _OBLIQUE_VIEW.search(text):
            raise _build_view_error("an oblique", attribute)
        if code in _LATERAL_VIEW_CODES or _LATERAL_VIEW.search(text):
            raise _build_view_error("a lateral", attribute)
        if is_radiograph and _OTHER_VIEW.search(text):
            raise _build_view_error("a non-frontal", attribute)
    directions = {value[:1] for value in get_strings(header, "PatientOrientation")}
    is_sagittal = bool(directions & {"A", "P"} and directions & {"H", "F"})
    if is_sagittal and modality_code != "CT" and position not in ("AP", "PA"):
        raise _build_view_error("a lateral", "PatientOrientation")
    # The x components of both directions: neither crosses the patient from side to side.
    cosines = get_numbers(header, "ImageOrientationPatient")
    is_sagittal = len(cosines) == 6 and any(cosines) and max(map(abs, cosines[::3])) < 0.5
    if is_sagittal and is_radiograph and position not in ("AP", "PA"):
        raise _build_view_error("a lateral", "ImageOrientationPatient")


def _build_view_error(view: str, attribute: str) -> NotApplicableError:
    return NotApplicableError(
        f"is {view} view ({attribute}). Only frontal chest X-rays are supported."
    )


def _normalize_terms(names: list[str]) -> frozenset[str]:
    """Bring free text and code meanings, such as "Left hand", to the form of the defined terms."""
    return frozenset(_FILLER.sub("", name) for name in names)
