// The little Markdown that chat needs: fenced code, inline code, bold and headings.
// Everything becomes a text node. Nothing a model writes is ever parsed as HTML or made a link.

export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*|^#{1,6} .+$)/m).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part.startsWith("`")) return element("code", part.slice(1, -1));
    return element("strong", part.startsWith("#") ? part.replace(/^#+ /, "") : part.slice(2, -2));
  });
}

export function markdown(text) {
  return text.split(/^ *```[^`\n]*$\n?/m).flatMap((part, index) => {
    if (index % 2 === 1) return [element("pre", element("code", part.trimEnd()))];
    const paragraphs = part.split(/\n{2,}/).filter((paragraph) => paragraph.trim());
    return paragraphs.map((paragraph) => element("p", ...inline(paragraph.replace(/^\n|\n$/g, ""))));
  });
}
