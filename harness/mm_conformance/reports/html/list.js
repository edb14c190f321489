// Draws the list of cases and its filters, and starts the page.

const PAGE_ROWS = 200;
const CASES = dataOf("cases");
const view = { rows: [], shown: 0, chosen: null, place: {}, texts: new Map() };

// Return the indices of the targets that the target filter lets through.
function columns() {
  const only = CASES.targets.indexOf(view.place.target);
  return only < 0 ? CASES.targets.map((_, column) => column) : [only];
}

function hasWords(row, words) {
  const key = `${row.index} ${view.place.target}`;
  if (!view.texts.has(key)) view.texts.set(key, searchText(row, columns(), row.findings.map((n) => CASES.findings[n].text)));
  return words.every((word) => view.texts.get(key).includes(word));
}

function filter() {
  const { status, tag, search, finding } = view.place;
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const shown = columns();
  view.rows = CASES.rows.filter(
    (row) =>
      (!finding || row.findings.includes(Number(finding))) &&
      (!status || shown.some((column) => row.results[column][0] === status)) &&
      (!tag || row.tags.includes(tag)) &&
      (!words.length || hasWords(row, words)),
  );
  document.querySelector("main").classList.toggle("many", shown.length > 2);
  const titles = ["Case", ...shown.map((column) => CASES.targets[column])];
  const head = element("tr", {}, titles.map((title) => element("th", { scope: "col" }, title)));
  document.querySelector("#list thead").replaceChildren(head);
  document.querySelector("#list tbody").replaceChildren();
  byId("count").textContent =
    `${view.rows.length} of ${CASES.rows.length} cases. Figures: error over the noise floor.`;
  view.shown = 0;
  showRows(PAGE_ROWS);
}

// Add rows to the list until it shows `count` cases, or all that pass the filters.
function showRows(count) {
  const shown = columns();
  const cell = ([status, ratio]) =>
    element("td", {}, badge(status), ratio !== null && element("span", { class: "ratio" }, times(ratio)));
  for (; view.shown < Math.min(count, view.rows.length); view.shown++) {
    const place = view.shown;
    const row = view.rows[place];
    const keydown = (event) => {
      const to = moved(event, place, view.rows.length, "ArrowUp", "ArrowDown");
      if (to === undefined) return;
      go({ case: view.rows[to].id }, { replaces: true });
      view.rows[to].button.focus({ preventScroll: true });
      view.rows[to].button.scrollIntoView({ block: "nearest" });
    };
    row.button = element("button", { type: "button", tabindex: -1, keydown }, row.id);
    const name = element("th", { scope: "row" }, row.button);
    const cells = shown.map((column) => cell(row.results[column]));
    document.querySelector("#list tbody").append(element("tr", { click: () => go({ case: row.id }) }, name, cells));
  }
  byId("more").hidden = view.shown === view.rows.length;
}

function display(row) {
  view.chosen?.button?.removeAttribute("aria-current");
  view.chosen?.button?.setAttribute("tabindex", -1);
  view.chosen = row;
  if (!row) {
    byId("case").replaceChildren(element("p", { class: "aside" }, "No case matches the filters."));
    return;
  }
  showRows(view.rows.indexOf(row) + 1);
  filled(row.button, { "aria-current": "true", tabindex: 0 }, []);
  byId("case").replaceChildren(caseView(row, columns(), CASES.targets));
}

// Apply the filters of a place (see address.js) and show its case, or else the first case that
// passes the filters. Return the place, corrected to what is shown.
function show(place) {
  const before = view.place;
  view.place = place;
  for (const id of FILTERS) {
    if (byId(id).value !== place[id]) byId(id).value = place[id];
    place[id] = byId(id).value; // This clears a filter whose value the report does not offer.
  }
  for (const button of document.querySelectorAll("[data-finding]")) {
    button.setAttribute("aria-pressed", button.dataset.finding === place.finding);
  }
  if ([...FILTERS, "finding"].some((name) => before[name] !== place[name])) filter();
  display(view.rows.find((row) => row.id === place.case) ?? view.rows[0]);
  place.case = view.chosen?.id ?? "";
  return place;
}

// Change the chosen case or some filters, and write the result into the URL.
function go(changes, { replaces = false } = {}) {
  keepInAddress(show({ ...view.place, ...changes }), replaces);
  if ("case" in changes) reveal();
}

// Scroll to the chosen case, unless it begins in the upper half of the window.
function reveal() {
  const top = byId("case").getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) byId("case").scrollIntoView();
}

function followAddress() {
  const place = placeInAddress();
  const asked = place.case;
  keepInAddress(show(place), true);
  // The header describes the first case, so the page does not scroll away from it for that case.
  if (asked && asked !== CASES.rows[0].id) reveal();
}

function start() {
  CASES.rows.forEach((row, index) => Object.assign(row, { index, findings: [] }));
  CASES.findings.forEach(({ rows }, number) => rows.forEach((index) => CASES.rows[index].findings.push(number)));
  const statuses = new Set(CASES.rows.flatMap((row) => row.results.map(([status]) => status)));
  const tags = [...new Set(CASES.rows.flatMap((row) => row.tags))].sort();
  for (const [id, values] of [["status", statuses], ["tag", tags], ["target", CASES.targets]]) {
    for (const value of values) byId(id).append(element("option", { value }, value));
    byId(id).addEventListener("change", () => go({ [id]: byId(id).value }));
  }
  byId("target").hidden = CASES.targets.length < 2;
  // A search adds one entry to the browser's history, however many letters are typed.
  byId("search").addEventListener("input", () => go({ search: byId("search").value }, { replaces: !!view.place.search }));
  byId("more").addEventListener("click", () => showRows(view.shown + PAGE_ROWS));
  byId("enlarged").addEventListener("click", () => byId("enlarged").close());
  document.addEventListener("click", ({ target }) => {
    const finding = target.dataset.finding;
    if (finding) go({ finding: view.place.finding === finding ? "" : finding });
    if (target.matches(".copy")) copyBeside(target);
  });
  byId("theme").addEventListener("click", () => {
    const style = document.documentElement.style;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  });

  if (!CASES.rows.length) return;
  document.querySelector("main").hidden = false;
  history.scrollRestoration = "manual";
  addEventListener("hashchange", followAddress);
  followAddress();
}

start();
