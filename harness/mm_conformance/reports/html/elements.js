"use strict";
// Helpers that build the page's elements. Strings only ever become text nodes, so nothing from a
// case or a model is read as markup.

const SIGNS = { pass: "✓", fail: "✗", error: "!", skip: "–", xfail: "✗", xpass: "!" };
// The statuses whose names do not explain themselves.
const MEANINGS = {
  xfail: "a known failure, which is expected and does not fail the run",
  xpass: "a known failure that now conforms, which fails the run until its entry is removed",
};

const byId = (id) => document.getElementById(id);
const dataOf = (name) => JSON.parse(byId(`${name}-data`).textContent);

// Give a node these attributes and children, and return it. An attribute whose value is a function
// becomes an event listener, and a falsy child is left out.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

function element(tag, attributes, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

// Make an SVG element.
function shape(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function badge(status) {
  const sign = element("span", { "aria-hidden": "true" }, `${SIGNS[status]} `);
  return element("span", { class: `badge ${status}` }, sign, status);
}

// Return the nodes of a sentence that prose.py has split into plain text and code.
const prose = (parts) => parts.map((part, n) => (n % 2 ? element("code", {}, part) : part));

// As `prose`, but with a capital letter and a full stop.
function sentence(parts) {
  const whole = [...parts];
  whole[0] = whole[0].replace(/^[a-z](?=[a-z']*[ ,])/, (letter) => letter.toUpperCase()); // But not a name such as top_k.
  whole.push(whole.pop().replace(/\.?$/, "."));
  return prose(whole);
}

const hasText = (parts) => parts?.some(Boolean);

// Return the index to which a key moves from `index`, in a list of `count` items. The keys are
// `back`, `forward`, Home and End. Return undefined for any other key.
function moved(event, index, count, back, forward) {
  const to = { [back]: index - 1, [forward]: index + 1, Home: 0, End: count - 1 }[event.key];
  if (to === undefined || event.altKey || event.ctrlKey || event.metaKey) return undefined;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, to));
}

function commandView(label, command) {
  const copy = element("button", { type: "button", class: "copy" }, "Copy");
  return element("p", { class: "command" }, element("b", {}, label), element("code", {}, command), copy);
}

// Copy the command that stands before a Copy button. This uses `execCommand`, since the clipboard
// API is missing where CI serves its artifacts over plain http.
function copyBeside(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
}
