// Small helpers that all the page's scripts use. page.py joins the scripts into one, with this file first.
"use strict";

const find = (selector) => document.querySelector(selector);
const formatNumber = new Intl.NumberFormat("en").format;
const formatCompact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const formatPercent = new Intl.NumberFormat("en", { style: "percent" }).format;
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatSpeedUp = (ratio) => (ratio ? `${ratio.toFixed(2)}x` : "");
const distinctTexts = (texts) => [...new Set(texts)].filter((text) => text !== "");
const compareAsNumbers = new Intl.Collator("en", { numeric: true }).compare; // so that "[4]" comes before "[10]"

function formatSeconds(seconds) {
  if (!seconds) return "";
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  if (seconds >= 1e-3) return `${(seconds * 1e3).toFixed(1)} ms`;
  return `${(seconds * 1e6).toFixed(1)} µs`;
}

// Returns the first few texts, and then one that counts the others.
function firstFew(texts, limit) {
  if (texts.length <= limit) return texts;
  return [...texts.slice(0, limit), `and ${formatNumber(texts.length - limit)} more`];
}

// Returns a function that gives the same answers as `compute`, and computes each of them only once.
function remembering(compute) {
  const answers = new Map();
  return (key) => {
    if (!answers.has(key)) answers.set(key, compute(key));
    return answers.get(key);
  };
}

// Makes an element. Children that are strings become text nodes, so nothing in a case is ever read as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const statusBadge = (status, text = status) => element("span", { className: `badge ${status}` }, text);
const quietNote = (text) => element("p", { className: "quiet" }, text);
const figure = (caption, content) => element("figure", {}, element("figcaption", {}, caption), content);
