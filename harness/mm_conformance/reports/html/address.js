// Keeps the page's "place" in the URL's fragment. A place is the chosen case and the filters.

const FILTERS = ["status", "tag", "target", "search"];
const PLACE = ["case", ...FILTERS, "finding"];

function placeInAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(PLACE.map((name) => [name, given.get(name) ?? ""]));
}

// Write a place into the URL. If `replaces` is set, add no entry to the browser's history.
function keepInAddress(place, replaces) {
  const address = `#${new URLSearchParams(PLACE.filter((name) => place[name]).map((name) => [name, place[name]]))}`;
  if (address !== location.hash) history[replaces ? "replaceState" : "pushState"](null, "", address);
}
