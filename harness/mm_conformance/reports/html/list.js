// The list of cases, its filters, and the start of the page.

const PAGE_ROWS = 200;
const CASES = dataOf("cases");
const view = { rows: [], shown: 0, chosen: null, finding: null };

function columns() {
  const only = byId("target").value;
  return only ? [Number(only)] : CASES.targets.map((_, column) => column);
}

function filter() {
  const [status, tag] = [byId("status").value, byId("tag").value];
  const words = byId("search").value.trim().toLowerCase();
  const members = view.finding === null ? null : new Set(CASES.findings[view.finding]);
  const shown = columns();
  view.rows = CASES.rows.filter((row) => {
    const results = shown.map((column) => row.results[column]);
    return (
      (!members || members.has(row.index)) &&
      (!status || results.some(([each]) => each === status)) &&
      (!tag || row.tags.includes(tag)) &&
      (!words || [row.id, ...results.map((each) => each.slice(2))].join(" ").toLowerCase().includes(words))
    );
  });
  const titles = ["Case", ...shown.map((column) => CASES.targets[column])];
  const head = element("tr", {}, titles.map((title) => element("th", { scope: "col" }, title)));
  document.querySelector("#list thead").replaceChildren(head);
  document.querySelector("#list tbody").replaceChildren();
  byId("count").textContent =
    `${view.rows.length} of ${CASES.rows.length} cases. Figures: error over the noise floor.`;
  view.shown = 0;
  showRows(PAGE_ROWS);
  display(view.rows.includes(view.chosen) ? view.chosen : view.rows[0]);
}

function showRows(count) {
  const shown = columns();
  const cell = ([status, ratio]) =>
    element("td", {}, badge(status), ratio !== null && element("span", { class: "ratio" }, times(ratio)));
  for (; view.shown < Math.min(count, view.rows.length); view.shown++) {
    const place = view.shown;
    const row = view.rows[place];
    const keydown = (event) => {
      const to = moved(event, place, view.rows.length, "ArrowUp", "ArrowDown");
      if (to !== undefined) visit(view.rows[to]).focus();
    };
    row.button = element("button", { type: "button", tabindex: -1, keydown }, row.id);
    const name = element("th", { scope: "row" }, row.button);
    const cells = shown.map((column) => cell(row.results[column]));
    document.querySelector("#list tbody").append(element("tr", { click: () => visit(row) }, name, cells));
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

// As `display`, and the address then leads back to this case.
function visit(row) {
  display(row);
  history.replaceState(null, "", `#${encodeURIComponent(row.id)}`);
  return row.button;
}

function start() {
  CASES.rows.forEach((row, index) => (row.index = index));
  const statuses = new Set(CASES.rows.flatMap((row) => row.results.map(([status]) => status)));
  const tags = [...new Set(CASES.rows.flatMap((row) => row.tags))].sort();
  for (const [id, values] of [["status", statuses], ["tag", tags]]) {
    for (const value of values) byId(id).append(element("option", { value }, value));
  }
  CASES.targets.forEach((name, value) => byId("target").append(element("option", { value }, name)));
  byId("target").hidden = CASES.targets.length < 2;
  byId("search").addEventListener("input", filter);
  for (const id of ["status", "tag", "target"]) byId(id).addEventListener("change", filter);
  byId("more").addEventListener("click", () => showRows(view.shown + PAGE_ROWS));

  const buttons = [...document.querySelectorAll("[data-finding]")];
  buttons.forEach((button, index) =>
    button.addEventListener("click", () => {
      view.finding = view.finding === index ? null : index;
      buttons.forEach((each, n) => each.setAttribute("aria-pressed", n === view.finding));
      filter();
    }),
  );
  byId("theme").addEventListener("click", () => {
    const style = document.documentElement.style;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  });

  if (!CASES.rows.length) return;
  view.chosen = CASES.rows.find((row) => `#${encodeURIComponent(row.id)}` === location.hash);
  document.querySelector("main").hidden = false;
  filter();
}

start();
