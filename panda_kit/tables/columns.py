"""The accepted names of each column. Letter case, spaces and punctuation in a name are ignored."""

ID_COLUMN = (
    "image_id",
    "slide_id",
    "slide",
    "slide_name",
    "image",
    "image_name",
    "file_name",
    "file",
    "id",
)
ISUP_COLUMN = (
    "isup_grade",
    "isup",
    "isup_grade_group",
    "grade_group",
    "gleason_grade_group",
    "grade",
)
GLEASON_COLUMN = ("gleason_score", "gleason", "gleason_grade", "gleason_sum")
PRIMARY_COLUMN = ("gleason_primary", "primary_gleason", "primary_pattern", "primary", "gleason_1")
SECONDARY_COLUMN = (
    "gleason_secondary",
    "secondary_gleason",
    "secondary_pattern",
    "secondary",
    "gleason_2",
)
CENTRE_COLUMN = ("data_provider", "centre", "center", "provider", "hospital", "institution", "lab")
PATIENT_COLUMN = ("patient_id", "patient", "subject_id", "subject", "case_id", "case")
MPP_COLUMN = ("microns_per_pixel", "mpp", "µm_per_pixel", "um_per_pixel", "µm/px", "um/px")
SCORE_COLUMN = ("score", "probs_raw")
CANCER_PROBABILITY_COLUMN = ("cancer_probability",)
# In training's out-of-fold.csv and test-grades.csv, `label` is the ground truth and `isup_grade`
# is the prediction.
TRAINING_LABEL_COLUMN = ("label",)
