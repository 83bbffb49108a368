// The cohort page's table. Only ROWS_PER_PAGE rows exist at a time, whatever the cohort's size.
"use strict";

const ROWS_PER_PAGE = 200;
const formatFixed = digits => value => value.toFixed(digits);
// Rounded down, so that 100% means all of the tissue.
const formatFraction = value => `${Math.floor(100 * value + 1e-9)}%`;
const formatFlags = flags => flags.join(", ").replaceAll("_", " ");

const COLUMNS = [
  { key: "image_id", heading: "Slide" },
  { key: "isup_grade", heading: "ISUP grade", isNumber: true },
  { key: "gleason_score", heading: "Gleason" },
  { key: "highest_core_isup_grade", heading: "Highest core", isNumber: true },
  { key: "score", heading: "Score", isNumber: true, format: formatFixed(2) },
  { key: "margin", heading: "Margin", isNumber: true, format: formatFixed(3) },
  { key: "cancer_probability", heading: "Cancer probability", isNumber: true, format: formatFixed(2) },
  { key: "tumour_length_mm", heading: "Tumour, mm", isNumber: true, format: formatFixed(1) },
  { key: "tissue_mm2", heading: "Tissue, mm²", isNumber: true, format: formatFixed(1) },
  { key: "usable_tissue_fraction", heading: "Usable tissue", isNumber: true, format: formatFraction },
  { key: "quality_flags", heading: "Quality flags", format: formatFlags },
  { key: "pass_count", heading: "Passes", isNumber: true },
].filter(column => COHORT.slides.some(slide => slide[column.key] !== undefined));

const table = document.getElementById("slides");
const filters = document.getElementById("filters");
const patientsById = new Map(COHORT.patients.map(patient => [patient.patient_id, patient]));
let pageIndex = 0;

function createElement(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function updateSettings(changes) {
  const settings = readSettings();
  settings.delete("slide");
  for (const [name, value] of Object.entries({ page: "", ...changes })) {
    if (value) settings.set(name, value);
    else settings.delete(name);
  }
  history.replaceState(null, "", `#${settings}`);
  renderTable();
}

function createHeading(column) {
  const heading = createElement("th", "", column.isNumber ? "number" : "");
  heading.dataset.key = column.key;
  heading.append(createElement("button", column.heading));
  heading.addEventListener("click", () => {
    const isAscending = heading.getAttribute("aria-sort") === "ascending";
    updateSettings({ sort: column.key, order: isAscending ? "descending" : "" });
  });
  return heading;
}

function createSlideRow(slide, settings) {
  const row = document.createElement("tr");
  for (const { key, isNumber, format = String } of COLUMNS) {
    const text = slide[key] === undefined ? "" : format(slide[key]);
    row.append(createElement("td", text, isNumber ? `number ${key}` : key));
  }
  if (slide.page) {
    const link = createElement("a", slide.image_id);
    link.href = `pages/${encodeURIComponent(slide.page)}#${settings}`;
    row.cells[0].replaceChildren(link);
  }
  return row;
}

// A note has a row of its own, because a column would be too narrow for it.
function createNoteRows(slide) {
  const explanation = [COHORT.status_labels[slide.status], slide.note].filter(Boolean).join(": ");
  const origin = slide.is_from_earlier_run && `From an earlier run with ${slide.bundle}`;
  const text = [explanation, origin].filter(Boolean).join(". ");
  return text ? [createWideRow("td", "slide-note", createElement("span", text, "note"))] : [];
}

function createWideRow(cellTag, className, ...children) {
  const content = createElement("div", "");
  content.append(...children);
  const cell = Object.assign(document.createElement(cellTag), { colSpan: COLUMNS.length });
  cell.append(content);
  const row = createElement("tr", "", className);
  row.append(cell);
  return row;
}

function describePatient(patient) {
  const parts = [
    ["highest ISUP grade", patient.highest_isup_grade],
    ["global ISUP grade", patient.global_isup_grade],
    ["cores", patient.core_count || null],
    ["positive cores", patient.core_count ? patient.positive_core_count : null],
    ["ungraded slides", patient.ungraded_slide_count || null],
  ];
  const knownParts = parts.filter(([, value]) => (value ?? null) !== null);
  return knownParts.map(([label, value]) => `${label}: ${value}`).join(", ");
}

function createPatientRow(patientId) {
  const patient = patientsById.get(patientId);
  if (!patient) return createWideRow("th", "patient", "No patient id");
  const summary = createElement("span", describePatient(patient), "note");
  return createWideRow("th", "patient", `Patient ${patientId} `, summary);
}

function renderControls(settings) {
  for (const field of filters.elements) field.value = settings.get(field.name) ?? "";
  for (const heading of table.tHead.rows[0].cells) {
    const isSorted = heading.dataset.key === (settings.get("sort") ?? DEFAULT_SORT_KEY);
    heading.setAttribute("aria-sort", isSorted ? settings.get("order") ?? "ascending" : "none");
  }
}

function renderTable() {
  const settings = readSettings();
  const slides = selectSlides(COHORT, settings);
  // A slide page links back with `slide`, to the rows that contain that slide.
  const slideIndex = slides.findIndex(slide => slide.page === settings.get("slide"));
  const requestedPage = slideIndex < 0 ? Number(settings.get("page")) || 0 : slideIndex / ROWS_PER_PAGE;
  const lastPage = Math.ceil(slides.length / ROWS_PER_PAGE) - 1;
  pageIndex = Math.max(0, Math.min(Math.floor(requestedPage), lastPage));
  const start = pageIndex * ROWS_PER_PAGE;
  const pageSlides = slides.slice(start, start + ROWS_PER_PAGE);

  const rows = [];
  pageSlides.forEach((slide, index) => {
    const startsPatient = index === 0 || slide.patient_id !== pageSlides[index - 1].patient_id;
    if (startsPatient && isGroupedByPatient(COHORT, settings)) rows.push(createPatientRow(slide.patient_id));
    rows.push(createSlideRow(slide, settings), ...createNoteRows(slide));
  });
  table.tBodies[0].replaceChildren(...rows);

  renderControls(settings);
  document.getElementById("row-range").textContent = slides.length
    ? `${start + 1} to ${start + pageSlides.length} of ${slides.length}`
    : "No slide matches the filters.";
  document.getElementById("previous-rows").disabled = pageIndex === 0;
  document.getElementById("next-rows").disabled = pageIndex >= lastPage;
}

function showPage(index) {
  updateSettings({ page: index });
  filters.scrollIntoView();
}

table.tHead.rows[0].append(...COLUMNS.map(createHeading));
filters.addEventListener("submit", event => event.preventDefault());
for (const type of ["input", "change"]) {
  filters.addEventListener(type, ({ target }) => {
    const hasChanged = target.value !== (readSettings().get(target.name) ?? "");
    if (hasChanged) updateSettings({ [target.name]: target.value });
  });
}
document.getElementById("previous-rows").addEventListener("click", () => showPage(pageIndex - 1));
document.getElementById("next-rows").addEventListener("click", () => showPage(pageIndex + 1));
window.addEventListener("hashchange", renderTable);
window.addEventListener("pageshow", () => renderControls(readSettings()));
renderTable();
