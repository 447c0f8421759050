// Makes part of the page like a newer copy of it, by changing only what differs. A node that stays
// is never moved or made anew, and so the focus, the selection and the scroll position stay too.

function morph(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) return morphText(node, fresh.data);
  if (node.matches("form") || node.isEqualNode(fresh)) return; // A form holds what the reader has typed.
  if (node.id === "log") return morphLog(node, fresh);
  morphAttributes(node, fresh);
  morphChildren(node, node.firstChild, fresh);
}

function morphText(node, text) {
  const old = node.data;
  const shorter = Math.min(old.length, text.length);
  let start = 0;
  let end = 0;
  while (start < shorter && old[start] === text[start]) start++;
  while (end < shorter - start && old.at(-1 - end) === text.at(-1 - end)) end++;
  if (old !== text) node.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}

function morphAttributes(element, fresh) {
  for (const name of element.getAttributeNames()) if (!fresh.hasAttribute(name)) element.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (element.getAttribute(name) !== value) element.setAttribute(name, value);
}

// An element is known by its id, a link that has none by its text, and any other node by its place.
const keyOf = (node) => node.id || (node.nodeName === "A" ? `link ${node.textContent.replace(/[\d,]+/g, "")}` : "");

// From the child `next` on.
function morphChildren(parent, next, fresh) {
  const wanted = [...fresh.childNodes];
  const due = new Map();
  for (const key of wanted.map(keyOf).filter(Boolean)) due.set(key, (due.get(key) ?? 0) + 1);
  const drop = () => {
    const gone = next;
    next = next.nextSibling;
    gone.remove();
  };
  for (const node of wanted) {
    const key = keyOf(node);
    while (next && keyOf(next) && !due.get(keyOf(next))) drop();
    if (key) {
      due.set(key, due.get(key) - 1);
      let same = next;
      while (same && keyOf(same) !== key) same = same.nextSibling;
      while (same && next !== same) drop();
    }
    if (next && keyOf(next) === key && next.nodeName === node.nodeName) {
      morph(next, node);
      next = next.nextSibling;
    } else {
      parent.insertBefore(node, next);
    }
  }
  while (next) drop();
}
