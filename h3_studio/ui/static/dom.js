// Renders a tree of virtual nodes. Text is only ever assigned as text, so user input cannot become markup.

/**
 * Returns a virtual node. `key`, or else `id`, identifies it among its siblings. `onmount(element)` runs once and
 * `onrender(element)` after every render. A falsy child renders nothing.
 */
export const h = (tag, props = {}, ...children) => ({ tag, props, children: children.flat(Infinity) });

// The user changes these, so they are compared with the element and not with the previous render.
const LIVE_PROPERTIES = new Set(["value", "checked", "selected", "open"]);
const renderedProps = new WeakMap();
const renderedKeys = new WeakMap();

function patchProps(element, props) {
  const previous = renderedProps.get(element) ?? {};
  renderedProps.set(element, props);
  for (const name of Object.keys({ ...previous, ...props })) {
    const value = props[name];
    if (name === "key") continue;
    if (name.startsWith("on")) element[name] = value ?? null;
    else if (LIVE_PROPERTIES.has(name)) {
      if (value !== undefined && element[name] !== value) element[name] = value;
    } else if (value === previous[name]) continue;
    else if (value == null || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
    else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
  }
}

/** Updates the children of `parent` to match `nodes`, reusing elements so that focus and playback are kept. */
export function patchChildren(parent, nodes) {
  const getKey = (node, index) => `${node.tag ?? "#text"} ${node.props?.key ?? node.props?.id ?? index}`;
  const nodesByKey = new Map(nodes.flatMap((node, index) => (node ? [[getKey(node, index), node]] : [])));
  const existing = new Map();
  for (const child of [...parent.childNodes]) {
    if (nodesByKey.has(renderedKeys.get(child))) existing.set(renderedKeys.get(child), child);
    else child.remove();
  }
  let cursor = parent.firstChild;
  for (const [key, node] of nodesByKey) {
    const child = existing.get(key) ?? (node.tag ? document.createElement(node.tag) : new Text());
    renderedKeys.set(child, key);
    if (child === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(child, cursor);
    if (!node.tag) {
      if (child.data !== String(node)) child.data = node;
      continue;
    }
    patchProps(child, node.props);
    patchChildren(child, node.children);
    if (!existing.has(key)) node.props.onmount?.(child);
    node.props.onrender?.(child);
  }
}
