// A slide page's links: to its neighbours in the cohort's order, back to the cohort, and the
// GeoJSON download.
"use strict";

function linkNeighbours() {
  const settings = readSettings();
  const page = document.querySelector("nav").dataset.page;
  const slides = selectSlides(COHORT, settings).filter(slide => slide.page);
  const index = slides.findIndex(slide => slide.page === page);
  settings.set("slide", page);
  document.getElementById("cohort-link").href = `../index.html#${settings}`;
  if (index < 0) return;

  document.getElementById("position").textContent = `${index + 1} of ${slides.length}`;
  for (const [id, neighbour] of [["previous", slides[index - 1]], ["next", slides[index + 1]]]) {
    if (neighbour) document.getElementById(id).href = `${encodeURIComponent(neighbour.page)}#${settings}`;
  }
}

// Browsers ignore `download` on a link to another file:// URL, but honour it for a blob.
function linkGeoJson() {
  const data = document.getElementById("geojson-data");
  const blob = new Blob([data.textContent], { type: "application/geo+json" });
  document.getElementById("geojson").href = URL.createObjectURL(blob);
}

linkGeoJson();
linkNeighbours();
