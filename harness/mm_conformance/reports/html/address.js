// The page's place, which is its case and its filters, as the address holds it.

const FILTERS = ["status", "tag", "target", "search"];
const PLACE = ["case", ...FILTERS, "finding"];

function placeInAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(PLACE.map((name) => [name, given.get(name) ?? ""]));
}

function keepInAddress(place, replaces) {
  const address = `#${new URLSearchParams(PLACE.filter((name) => place[name]).map((name) => [name, place[name]]))}`;
  if (address !== location.hash) history[replaces ? "replaceState" : "pushState"](null, "", address);
}
