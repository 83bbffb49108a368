// The slide viewer, on Leaflet. A position is L.latLng(y, x) in level-0 pixels, and a box is
// [x, y, width, height]. At zoom 0, one screen pixel is one pixel of the detail tiles.
"use strict";

const VIEWER = JSON.parse(document.getElementById("viewer-data").textContent);
const MAX_SCREEN_PIXELS_PER_FILE_PIXEL = 4;
const MAX_SCALE_BAR_PX = 120;
const LABEL_SIZE_PX = 24;
const LABEL_PITCH_PX = LABEL_SIZE_PX + 2;
const LABEL_SEARCH_RADIUS = 6;
const FIT_PADDING_PX = [LABEL_SIZE_PX, LABEL_SIZE_PX];

const viewerElement = document.getElementById("viewer");
const controls = document.getElementById("viewer-controls");

function toBounds([x, y, width, height]) {
  return L.latLngBounds([y, x], [y + height, x + width]);
}

function createMap() {
  const scale = 1 / VIEWER.detail_downsample;
  const crs = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(scale, 0, scale, 0) });
  const leafletMap = L.map(viewerElement, {
    crs,
    attributionControl: false,
    fadeAnimation: false,
    zoomAnimation: false,
    zoomSnap: 0,
    minZoom: -20,
    maxZoom: Math.log2(VIEWER.detail_downsample * MAX_SCREEN_PIXELS_PER_FILE_PIXEL),
  });
  // From the bottom up, below Leaflet's own panes for outlines and markers.
  ["overview", "detail", "crops", "heatmap", "quality"].forEach((name, index) => {
    leafletMap.createPane(name).style.zIndex = 300 + index;
  });
  return leafletMap;
}

const map = createMap();

function showBox(box) {
  map.fitBounds(toBounds(box), { padding: FIT_PADDING_PX, animate: false });
}

function addImage(url, box, pane) {
  return L.imageOverlay(url, toBounds(box), { pane }).addTo(map);
}

function addDetailTiles() {
  const DetailLayer = L.GridLayer.extend({
    createTile({ x, y }) {
      const url = VIEWER.detail_tiles[`${x},${y}`];
      return url ? Object.assign(new Image(), { src: url, alt: "" }) : document.createElement("div");
    },
  });
  const options = {
    pane: "detail",
    tileSize: VIEWER.detail_tile_size,
    bounds: toBounds(VIEWER.box),
    minNativeZoom: 0,
    maxNativeZoom: 0,
    // Below this zoom, the overview has all the pixels that the screen can show.
    minZoom: Math.log2(VIEWER.detail_downsample / VIEWER.overview_downsample),
  };
  new DetailLayer(options).addTo(map);
}

function addScaleBar() {
  const bar = L.DomUtil.create("div", "scale-bar");
  const control = Object.assign(L.control({ position: "topright" }), { onAdd: () => bar });
  control.addTo(map);
  map.on("zoomend", () => {
    const micronsPerScreenPixel = (VIEWER.microns_per_pixel * VIEWER.detail_downsample) / 2 ** map.getZoom();
    const maxMicrons = MAX_SCALE_BAR_PX * micronsPerScreenPixel;
    const magnitude = 10 ** Math.floor(Math.log10(maxMicrons));
    const microns = magnitude * [5, 2, 1].find(digit => digit * magnitude <= maxMicrons);
    bar.style.width = `${microns / micronsPerScreenPixel}px`;
    bar.textContent = microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm`;
  });
}

// An outline, and a label that moves the view to `viewBox` when it is clicked.
function createMarker({ text, title, className, outline, anchor, viewBox }) {
  const icon = L.divIcon({ html: text, className: `marker-label ${className}`, iconSize: LABEL_SIZE_PX });
  const label = L.marker(anchor, { icon, title, autoPanOnFocus: false });
  const leader = L.polyline([], { className: "leader", interactive: false });
  const group = L.featureGroup([outline, leader, label]);
  group.on("click", () => showBox(viewBox));
  label.on("keypress", ({ originalEvent }) => originalEvent.key === "Enter" && showBox(viewBox));
  return { anchor, label, leader, group };
}

function createTileMarker({ box, crop_box: cropBox }, index) {
  const bounds = toBounds(box);
  return createMarker({
    text: `${index + 1}`,
    title: `Top tile ${index + 1}`,
    className: "tile-label",
    outline: L.rectangle(bounds, { className: "tile-outline" }),
    anchor: L.latLng(box[1], box[0]),
    viewBox: cropBox,
  });
}

function createCoreMarker({ index, box, outlines }) {
  const latLngs = L.GeoJSON.coordsToLatLngs(outlines, 1);
  return createMarker({
    text: `C${index}`,
    title: `Core ${index}`,
    className: "core-label",
    outline: L.polygon(latLngs, { className: "core-outline", fill: false }),
    anchor: latLngs[0][0],
    viewBox: box,
  });
}

// Offsets from an anchor to the centre of its label, nearest first, preferring up and left.
function listLabelOffsets() {
  const offsets = [];
  for (let row = -LABEL_SEARCH_RADIUS; row <= LABEL_SEARCH_RADIUS; row++) {
    for (let column = -LABEL_SEARCH_RADIUS; column <= LABEL_SEARCH_RADIUS; column++) {
      offsets.push(L.point(column, row));
    }
  }
  const computeCost = ({ x, y }) => Math.hypot(x + 0.2, y + 0.3);
  offsets.sort((first, second) => computeCost(first) - computeCost(second));
  return offsets.map(offset => offset.subtract([0.5, 0.5]).multiplyBy(LABEL_PITCH_PX));
}

const LABEL_OFFSETS = listLabelOffsets();

function getLabelBounds(centre) {
  const halfSize = L.point(1, 1).multiplyBy((LABEL_SIZE_PX + 1) / 2);
  return L.bounds(centre.subtract(halfSize), centre.add(halfSize));
}

// Give each label the nearest position that covers no label or top tile, and a line to its anchor.
function arrangeLabels(markers) {
  const obstacles = VIEWER.top_tiles
    .map(tile => toBounds(tile.box))
    .map(bounds => L.bounds(map.project(bounds.getSouthWest()), map.project(bounds.getNorthEast())));
  const isFree = centre => !obstacles.some(obstacle => obstacle.overlaps(getLabelBounds(centre)));
  for (const { anchor, label, leader } of markers) {
    const candidates = LABEL_OFFSETS.map(offset => map.project(anchor).add(offset));
    const centre = candidates.find(isFree) ?? candidates[0];
    obstacles.push(getLabelBounds(centre));
    label.setLatLng(map.unproject(centre));
    leader.setLatLngs([anchor, map.unproject(centre)]);
  }
}

function initialiseViewer() {
  const tileMarkers = VIEWER.top_tiles.map(createTileMarker);
  const coreMarkers = VIEWER.cores.map(createCoreMarker);
  const markerGroups = {
    tiles: L.layerGroup(tileMarkers.map(marker => marker.group)),
    cores: L.layerGroup(coreMarkers.map(marker => marker.group)),
  };
  map.on("zoomend", () => arrangeLabels([...tileMarkers, ...coreMarkers]));
  addScaleBar();
  showBox(VIEWER.box);
  map.setMinZoom(map.getZoom() - 1);
  map.setMaxBounds(toBounds(VIEWER.box).pad(1));

  addImage(VIEWER.overview, VIEWER.box, "overview");
  if (Object.keys(VIEWER.detail_tiles).length) addDetailTiles();
  const crops = VIEWER.top_tiles.map((tile, index) =>
    L.imageOverlay(document.querySelectorAll(".top-tiles img")[index].src, toBounds(tile.crop_box), { pane: "crops" }),
  );
  L.layerGroup(crops).addTo(map);
  const heatmaps = VIEWER.heatmaps.map(({ key, url }) => ({ key, image: addImage(url, VIEWER.box, "heatmap") }));
  if (VIEWER.quality_overlay) addImage(VIEWER.quality_overlay, VIEWER.box, "quality");

  function applyControls() {
    const values = new FormData(controls);
    for (const { key, image } of heatmaps) image.getElement().hidden = key !== values.get("layer");
    for (const entry of document.querySelectorAll(".legend [data-layer]")) {
      entry.hidden = entry.dataset.layer !== values.get("layer");
    }
    for (const entry of document.querySelectorAll(".legend [data-toggle]")) {
      entry.hidden = !values.has(entry.dataset.toggle);
    }
    document.body.style.setProperty("--heatmap-opacity", values.get("opacity") / 100);
    map.getPane("quality").hidden = !values.has("quality");
    for (const [name, group] of Object.entries(markerGroups)) {
      if (values.has(name)) group.addTo(map);
      else group.remove();
    }
  }

  controls.addEventListener("input", applyControls);
  window.addEventListener("pageshow", applyControls); // a browser restores the form on going back
  applyControls();

  for (const button of document.querySelectorAll("[data-box]")) {
    button.addEventListener("click", () => {
      showBox(JSON.parse(button.dataset.box));
      viewerElement.scrollIntoView({ block: "nearest" });
      viewerElement.focus({ preventScroll: true });
    });
  }
}

initialiseViewer();
