"""What a column's heading says about its role, in any study."""

import re

from mmsub.readers.spelling import clean

# Keys of headings, the most telling first.
PATIENT_HEADINGS = (
    *("patientid", "patientidentifier", "bcrpatientbarcode", "patientbarcode", "casesubmitterid"),
    *("casessubmitterid", "submitterid", "patient", "caseid", "subjectid", "participantid"),
    *("patientno", "patientnumber", "patid", "subject", "participant", "case", "pid", "mrn"),
    "recordid",
)
SAMPLE_HEADINGS = (
    *("sampleid", "sampleidentifier", "tumorsamplebarcode", "samplebarcode", "sample"),
    *("samplename", "slideid", "slide", "filename", "barcode"),
)
ID_HEADINGS = (*PATIENT_HEADINGS, *SAMPLE_HEADINGS, "id")
ROW_NUMBER_HEADINGS = ("", "unnamed0", "index", "row")
SAMPLE_TYPE_HEADINGS = (
    *("sampletype", "tissuetype", "specimentype", "tumortype", "tumourtype", "sampleclass"),
    *("tumornormal", "tumournormal", "tumorornormal", "tumourornormal", "tumordescriptor"),
    *("samplestatus", "tissuestatus", "samplesource", "sampleorigin", "tissue"),
)
EVENT_HEADINGS = ("redcapeventname", "eventname", "visit", "visitname", "timepoint")
FORM_HEADINGS = ("redcaprepeatinstrument", "repeatinstrument")
# To be looked for in `heading_words`, joined by spaces.
OUTCOME_WORDS = (
    r"os|dfs|dss|pfs|rfs|efs|dfi|pfi|dmfs|bcss|survival|vital|death|dead|died|deceased|alive"
    r"|recur\w*|relapse\w*|progress(ion|ed|ive)?|follow ?up|followup|outcome|disease free|response"
    r"|pcr|event|censor\w*|nte|new (tumou?r|neoplasm)|last contact"
    r"|(neoplasm|cancer|tumou?r) status|margins?|residual"
)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


def heading_words(heading: str) -> list[str]:
    """`ageAtDiagnosis` and `AGE_AT_DIAGNOSIS` have the same three."""
    return [word.lower() for word in _WORDS.findall(clean(heading))]
