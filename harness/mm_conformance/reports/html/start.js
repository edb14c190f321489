// Connects the page's controls, and shows the place that the URL names.

function startFilters() {
  const statuses = new Set(CASES.rows.flatMap((row) => row.results.filter(Boolean).map(({ status }) => status)));
  const tags = [...new Set(CASES.rows.flatMap((row) => row.tags))].sort();
  for (const [id, values] of [["status", statuses], ["tag", tags], ["target", CASES.targets]]) {
    for (const value of values) byId(id).append(element("option", { value }, value));
    byId(id).addEventListener("change", () => go({ [id]: byId(id).value }));
  }
  byId("target").hidden = CASES.targets.length < 2;
  // A search adds one entry to the browser's history, however many letters are typed.
  byId("search").addEventListener("input", () => go({ search: byId("search").value }, { replaces: !!view.place.search }));
  byId("clear").addEventListener("click", () => go(NO_FILTERS));
  byId("more").addEventListener("click", () => showRows(view.shown + PAGE_ROWS));
  const meanings = [...statuses].filter((status) => MEANINGS[status]).map((status) => `${status} is ${MEANINGS[status]}.`);
  byId("key").textContent = ["Each figure is the case's error as a multiple of its noise floor.", ...meanings].join(" ");
}

function onClick(event) {
  const { target } = event;
  const link = target.closest(".timeline a");
  if (link) {
    event.preventDefault();
    go(placeIn(link.getAttribute("href")));
    revealPlace();
  } else if (target.dataset.finding) {
    go({ ...NO_FILTERS, ...NO_CASE, finding: target.dataset.finding }, { scrolls: false });
    document.querySelector("main").scrollIntoView();
    view.chosen?.button.focus({ preventScroll: true });
  } else if (target.matches(".copy")) copyBeside(target);
}

function start() {
  startTheme();
  document.addEventListener("click", onClick);
  for (const box of document.querySelectorAll(".scrolls")) box.after(overflowSign(box));
  if (!CASES.rows.length) return;

  CASES.rows.forEach((row, index) => Object.assign(row, { index, findings: [] }));
  CASES.findings.forEach(({ rows }, number) => rows.forEach((index) => CASES.rows[index].findings.push(number)));
  startFilters();
  byId("enlarged").addEventListener("click", () => byId("enlarged").close());
  byId("enlarged").addEventListener("close", onPictureClosed);
  document.querySelector("main").hidden = false;
  history.scrollRestoration = "manual";
  addEventListener("popstate", followAddress);
  addEventListener("scrollend", keepScroll);
  followAddress();
  // A reload folds the requests that the reader had opened, so the old position may miss the step.
  if (view.place.step) revealPlace();
}

start();
