// Builds elements, and updates the page in place. Names go in as text, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const isSameNode = (one, other) => one.nodeName === other.nodeName && one.id === other.id;
// An update never removes these attributes, which the user's clicks set.
const USER_SET_ATTRIBUTES = ["open", "aria-current"];

// Makes the children of `parent` like `wanted`. A node that stays is neither replaced nor moved, so it keeps the
// keyboard's focus, any selected text and its scroll position. Items of a list that grows need an id for that.
function updateChildren(parent, wanted) {
  const existing = [...parent.childNodes];
  let next = 0;
  for (const node of [...wanted]) {
    // Searching on for a node without an id could pass over, and so remove, one that is still wanted.
    const at = node.id ? existing.findIndex((old, index) => index >= next && isSameNode(old, node)) : next;
    if (existing[at] && isSameNode(existing[at], node)) {
      for (const old of existing.slice(next, at)) old.remove();
      updateNode(existing[at], node);
      next = at + 1;
    } else {
      parent.insertBefore(node, existing[next] ?? null);
    }
  }
  for (const old of existing.slice(next)) old.remove();
}

function updateNode(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) return void (node.nodeValue = wanted.nodeValue);
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && !USER_SET_ATTRIBUTES.includes(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  updateChildren(node, wanted.childNodes);
}

// Takes markup from the server, which has escaped whatever came from the run.
function parseMarkup(html) {
  const { content } = createElement("template", { innerHTML: html });
  // The indentation between a list's items would not line up once an item is added.
  for (const item of content.querySelectorAll("[id]")) {
    for (const space of [item.previousSibling, item.nextSibling]) {
      if (space?.nodeType === Node.TEXT_NODE && !space.nodeValue.trim()) space.remove();
    }
  }
  return content;
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
