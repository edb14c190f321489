// Draws one request of a case: its media, its prompt, and each target's answer.

const MEDIA = dataOf("media");

// How much of a long prompt is shown at each of its ends, until the reader asks for the rest.
const UNFOLDED = { characters: 300, turns: 4 };

function pictureView(src, alt) {
  function enlarge() {
    const close = element("button", { type: "button" }, "Close");
    byId("enlarged").replaceChildren(element("img", { src, alt }), close);
    openPicture();
  }
  return element("button", { type: "button", class: "picture", title: "Enlarge", click: enlarge }, element("img", { src, alt }));
}

function assetView([name, modality, key], resize) {
  const [numbers, share] = Object.hasOwn(MEDIA.previews, key) ? MEDIA.previews[key] : [[], "not embedded"];
  const file = name.split(/[\\/]/).pop();
  const shown = numbers.map((number, n) =>
    modality === "audio"
      ? element("audio", { src: MEDIA.uris[number], controls: "", "aria-label": file })
      : pictureView(MEDIA.uris[number], modality === "video" ? `${file}, picture ${n + 1}` : file),
  );
  const caption = [file, resize !== 1 && modality !== "audio" && ` × ${resize}`, share && ` (${share})`];
  return element("figure", { class: modality }, element("div", {}, shown), element("figcaption", { title: name }, caption));
}

function promptView(request) {
  const text = (whole) => folded([...whole], UNFOLDED.characters, "characters", (some) => some.join(""));
  function part(each) {
    if (typeof each === "string") return text(each);
    if (typeof each === "number") return element("span", { class: "chip" }, `${request.assets[each][1]} ${each + 1}`);
    const [start, count, end] = each;
    const gap = `${count.toLocaleString("en")} characters are left out of this report`;
    return folded([...start, element("span", { class: "chip" }, gap), ...end], UNFOLDED.characters, "characters", joined);
  }
  const message = ([role, parts]) =>
    element("p", { class: "text" }, element("span", { class: "role" }, role), parts.map(part));
  const turns = folded(request.messages, UNFOLDED.turns, "turns", (some) => some.map(message));
  const sampling = request.sampling && element("p", { class: "aside" }, `Sampling: ${request.sampling}.`);
  const field = ([name, value]) => element("p", { class: "aside text" }, `${name}: `, part(value));
  return element("div", { class: "prompt" }, turns, request.fields.map(field), sampling);
}

// Return characters and nodes as one node.
function joined(items) {
  const node = element("span", {}, items);
  node.normalize();
  return node;
}

// Return the node that shows the request with this index. `shown` has the `name`, `status` and
// `outcome` of each target that is shown. `steps` has the index of the request to open on or -1,
// its step or null, and a function `onChoice` for the reader's own choice.
function requestView(requests, index, shown, steps) {
  const request = requests[index];
  const answers = shown.map(({ outcome }) => outcome.answers[index]);
  const cell = (node, n) => element("div", {}, shown.length > 1 && element("h3", {}, shown[n].name), node);
  const isWanted = steps.request === index;
  function body() {
    const views = answerViews(answers, isWanted ? steps.step : null, (step) => steps.onChoice(index, step));
    return element(
      "div",
      { class: `request${request.assets.length === 1 && shown.length === 1 ? " beside" : ""}${isWanted ? " wanted" : ""}` },
      element("div", { class: "media" }, request.assets.map((asset) => assetView(asset, request.resize))),
      element("div", {}, promptView(request), element("div", { class: "columns" }, views.map(cell))),
    );
  }
  if (requests.length === 1) return body();

  // A batch can hold hundreds of requests, so each is drawn when it is opened.
  const failing = shown.filter((_, n) => answers[n]?.flaws.length);
  const status = failing.every((each) => each.status === "xfail") ? "xfail" : "fail";
  const title = `Request ${index + 1} of ${requests.length} `;
  const node = element("details", { class: "part" }, element("summary", {}, title, failing.length > 0 && badge(status)));
  const draw = () => node.children.length === 1 && node.append(body());
  node.addEventListener("toggle", draw);
  node.open = isWanted || requests.length <= 4 || shown.some(({ outcome }) => outcome.request === index);
  if (node.open) draw();
  return node;
}
