// Keeps the page's "place" in the URL's fragment, and moves from place to place. A place is the
// chosen case, the chosen request and step in it, and the filters. Each entry of the browser's
// history also holds how far the page was scrolled, so that Back returns to the same view.

const FILTERS = ["status", "tag", "target", "search"];
const LIST_FILTERS = [...FILTERS, "finding"];
const PLACE = ["case", "request", "step", ...LIST_FILTERS];
const blank = (names) => Object.fromEntries(names.map((name) => [name, ""]));
const NO_CASE = blank(["case", "request", "step"]);
const NO_FILTERS = blank(LIST_FILTERS);

function placeIn(fragment) {
  const given = new URLSearchParams(fragment.slice(1));
  return Object.fromEntries(PLACE.map((name) => [name, given.get(name) ?? ""]));
}

function addressOf(place) {
  return `#${new URLSearchParams(PLACE.filter((name) => place[name]).map((name) => [name, place[name]]))}`;
}

function keepScroll() {
  history.replaceState({ ...history.state, scrolled: scrollY }, "");
}

// Change the chosen case or some filters, and write the result into the URL. With `replaces`, the
// browser's history gets no new entry. With `scrolls`, a newly chosen case is brought into view.
function go(changes, { replaces = false, scrolls = "case" in changes } = {}) {
  if (!replaces) keepScroll();
  // A link's case that the report lacks is dropped with the first change.
  const leaves = "case" in changes || !view.chosen;
  show({ ...view.place, ...(leaves && NO_CASE), ...changes });
  const address = addressOf(view.place);
  if (address !== (location.hash || "#")) history[replaces ? "replaceState" : "pushState"](null, "", address);
  const top = byId("case").getBoundingClientRect().top;
  if (scrolls && (top < 0 || top > innerHeight / 2)) byId("case").scrollIntoView();
}

// Write the step that the reader has chosen into the URL. Requests are counted from 1 there, as on
// the page.
function keepStep(request, step) {
  Object.assign(view.place, { case: view.chosen.id, request: request ? String(request + 1) : "", step: String(step) });
  history.replaceState(history.state, "", addressOf(view.place));
}

// Show the place that the URL names, after loading, Back or Forward, or when a link was pasted.
function followAddress() {
  byId("enlarged").close();
  const place = placeIn(location.hash);
  if (!("case" in view.place) || addressOf(place) !== addressOf(view.place)) {
    const asked = { ...place };
    show(place);
    // A link is meant to lead to its case, even if its own filters would hide that.
    if (asked.case && !place.case) show({ ...asked, ...NO_FILTERS });
    if (location.hash) history.replaceState(history.state, "", addressOf(view.place));
  }
  if (history.state?.scrolled !== undefined) scrollTo(0, history.state.scrolled);
  else if (view.place.case) revealPlace();
}

// Scroll to the chosen case, and on to the chosen step's tokens if those are then out of sight.
function revealPlace() {
  byId("case").scrollIntoView();
  document.querySelector(".wanted .answer, .wanted:not(:has(.answer))")?.scrollIntoView({ block: "nearest" });
}

// Open the enlarged picture as an entry of the browser's history, so that Back closes it.
function openPicture() {
  keepScroll();
  history.pushState({ scrolled: scrollY, isPicture: true }, "");
  byId("enlarged").showModal();
}

function onPictureClosed() {
  if (history.state?.isPicture) history.back();
}
