// Makes sure that nothing is out of sight without a sign. Many browsers hide their scroll bars, so
// a box that scrolls says in words where it has more. Long text is folded behind a button.

// Return a line that says in which directions `box` has more, and keep that line up to date.
function overflowSign(box) {
  const sign = element("p", { class: "overflow aside" });
  function update() {
    const hidden = {
      above: box.scrollTop,
      below: box.scrollHeight - box.clientHeight - box.scrollTop,
      "to the left": box.scrollLeft,
      "to the right": box.scrollWidth - box.clientWidth - box.scrollLeft,
    };
    const sides = Object.keys(hidden).filter((side) => hidden[side] > 1);
    sign.textContent = sides.length ? `Scroll this box for more ${sides.join(" and ")}.` : "";
  }
  box.addEventListener("scroll", update);
  // A frame later, since the sign itself can change the box's size.
  const observer = new ResizeObserver(() => requestAnimationFrame(update));
  for (const node of [box, box.firstElementChild]) observer.observe(node);
  return sign;
}

// Scroll `box`, and not the page, so that `node` is in its middle, unless it is in view already.
function bringInto(box, node) {
  const [outer, inner] = [box, node].map((each) => each.getBoundingClientRect());
  const heading = box.querySelector("thead")?.offsetHeight ?? 0;
  if (inner.top < outer.top + heading || inner.bottom > outer.bottom) {
    box.scrollTop += inner.top - outer.top - (box.clientHeight - inner.height) / 2;
  }
}

// Return `items` with all but `keep` at each end behind a button. `draw` makes the nodes for a list
// of items, and `noun` names the items on the button.
function folded(items, keep, noun, draw) {
  if (items.length <= 3 * keep) return draw(items);
  const middle = items.slice(keep, -keep);
  function click() {
    // The keyboard's focus would be lost with the button.
    filled(button.parentElement, { tabindex: -1 }, []).focus({ preventScroll: true });
    button.replaceWith(...[draw(middle)].flat(Infinity).filter(Boolean));
  }
  const label = `Show ${middle.length.toLocaleString("en")} more ${noun}`;
  const button = element("button", { type: "button", class: "unfold", click }, label);
  return [draw(items.slice(0, keep)), button, draw(items.slice(-keep))];
}
