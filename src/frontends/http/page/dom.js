// Making elements. A string only ever becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

/** `name` is a tag with any classes, such as "p.quiet". Children that are absent are left out. */
export function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Sets custom properties, which the policy allows where it forbids a `style` attribute. */
export function withVariables(element, variables) {
  for (const [name, value] of Object.entries(variables)) element.style.setProperty(`--${name}`, value);
  return element;
}

/** Keeps the children that are the same, so a selection stays and a screen reader repeats nothing. */
export function fill(element, ...children) {
  const fresh = [...make("div", ...children).childNodes];
  const old = [...element.childNodes];
  fresh.forEach((node, index) => {
    if (!old[index]) element.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  old.slice(fresh.length).forEach((node) => node.remove());
}
