// The cohort's filters and sort order. The cohort page and the slide pages share this file, and
// keep the settings in the URL's fragment, so that they survive navigation without any storage.
"use strict";

const DEFAULT_SORT_KEY = "margin";
const HASH_PATTERN = /^[0-9a-f]{16,}$/i;
const NUMBER_WIDTH = 20;
const collator = new Intl.Collator("en");

for (const slide of COHORT.slides) Object.assign(slide, slide.measurements);

function readSettings() {
  return new URLSearchParams(location.hash.slice(1));
}

// Pad numbers, so that "slide 2" precedes "slide 10". The digits of a hexadecimal hash, such as
// a PANDA id, are not numbers: a hash sorts character by character.
function computeNameKey(name) {
  const padWord = word =>
    HASH_PATTERN.test(word) ? word : word.replace(/\d+/g, digits => digits.padStart(NUMBER_WIDTH, "0"));
  return name.replace(/[0-9a-z]+/gi, padWord);
}

function getSortValue(slide, key) {
  const value = slide[key] ?? null;
  if (Array.isArray(value)) return value.join(" ") || null;
  if (key === "image_id") return computeNameKey(value);
  return value === "" ? null : value;
}

// Empty values come last in both directions.
function compareValues(first, second, sign) {
  if (first === null || second === null) return (first === null) - (second === null);
  return sign * (typeof first === "string" ? collator.compare(first, second) : first - second);
}

function matchesFilters(slide, settings) {
  const grade = settings.get("grade");
  const flag = settings.get("flag");
  const search = (settings.get("search") ?? "").toLowerCase();
  const flags = slide.quality_flags ?? [];
  const flagChoices = [flags.length ? "any" : "none", ...flags];
  const names = [slide.image_id, slide.patient_id ?? ""];
  return (
    (!grade || grade === String(slide.isup_grade ?? slide.status)) &&
    (!flag || flagChoices.includes(flag)) &&
    names.some(name => name.toLowerCase().includes(search))
  );
}

function isGroupedByPatient(cohort, settings) {
  return cohort.patients.length > 0 && settings.get("group") !== "none";
}

// Return the slides that match the filters, in order. A patient's slides stay together, at the
// position of the first of them.
function selectSlides(cohort, settings) {
  const key = settings.get("sort") ?? DEFAULT_SORT_KEY;
  const sign = settings.get("order") === "descending" ? -1 : 1;
  const slides = cohort.slides
    .filter(slide => matchesFilters(slide, settings))
    .map(slide => ({ slide, value: getSortValue(slide, key) }))
    .sort((first, second) => compareValues(first.value, second.value, sign))
    .map(entry => entry.slide);
  if (!isGroupedByPatient(cohort, settings)) return slides;
  return [...Map.groupBy(slides, slide => slide.patient_id).values()].flat();
}
