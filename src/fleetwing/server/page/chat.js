import { element, markdown } from "./markdown.js";

const $ = (id) => document.getElementById(id);
let history = [];
let attached = []; // Data URLs.
let inFlight = null; // The AbortController of the reply that is streaming.
let model = null;
let lastCount = null;

function notify(message) {
  $("notice").textContent = message;
  $("notice").hidden = !message;
}

function showSettings(shown) {
  $("settings").hidden = !shown;
  $("toggle").setAttribute("aria-expanded", shown);
}

// Paths are relative, so that the page also works under a proxy's prefix.
async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-row").hidden = false;
    showSettings(true);
    throw new Error(key ? "That API key is wrong." : "Enter the server's API key in the settings.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

const explain = (error) => (error instanceof TypeError ? "The server cannot be reached." : error.message);

async function connect() {
  try {
    [model] = (await (await call("v1/models")).json()).data;
    $("model").textContent = model.id;
    $("attach").hidden = !model.accepts_images;
    notify("");
  } catch (error) {
    model = null;
    $("model").textContent = "Not connected";
    notify(explain(error));
  }
}

async function showLoad() {
  try {
    if (model && !document.hidden) {
      const text = await (await call("metrics")).text();
      const read = (name) => Number(text.match(new RegExp(`^fleetwing:${name}\\{.* (\\S+)$`, "m"))[1]);
      const count = { tokens: read("generation_tokens_total"), at: performance.now() };
      const speed = lastCount && (1000 * (count.tokens - lastCount.tokens)) / (count.at - lastCount.at);
      lastCount = count;
      $("speed").textContent = Math.max(0, speed ?? 0).toFixed(0);
      $("running").textContent = read("num_requests_running");
      $("queued").textContent = read("num_requests_waiting");
      $("cache").textContent = `${(100 * read("kv_cache_usage_perc")).toFixed(1)}%`;
    }
  } catch {
    for (const id of ["speed", "running", "queued", "cache"]) $(id).textContent = "–";
    if (!$("key-row").hidden) model = null; // Stop asking with a key that no longer works.
  }
  setTimeout(showLoad, 1000);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let step = await reader.read(); !step.done; step = await reader.read()) {
    const events = (pending + step.value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply did.");
}

function picture(url) {
  return Object.assign(element("img"), { src: url, alt: "Attached image" });
}

function addArticle(role, ...children) {
  const article = Object.assign(element("article", ...children), { className: role });
  $("messages").append(article);
  $("scroll").scrollTop = $("scroll").scrollHeight;
  return article;
}

// Returns the reply's article, and a function that draws its state at most once a frame.
function addReply(reply) {
  const [thought, answer, footer] = [element("div"), element("div"), element("footer")];
  const fold = element("details", element("summary", "Reasoning"), thought);
  answer.className = "answer";
  const article = addArticle("assistant", fold, answer, footer);
  let queued = false;
  const draw = () => {
    const box = $("scroll");
    const following = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
    queued = false;
    fold.hidden = !reply.reasoning;
    thought.textContent = reply.reasoning;
    answer.replaceChildren(...markdown(reply.content));
    const seconds = (reply.lastAt - reply.firstAt) / 1000;
    const facts = [reply.tokens ? `${reply.tokens} tokens` : "Waiting…"];
    if (seconds > 0) facts.push(`${((reply.tokens - reply.firstTokens) / seconds).toFixed(1)} tokens/s`);
    footer.textContent = [...facts, reply.ending].filter(Boolean).join(" · ");
    if (following) box.scrollTop = box.scrollHeight;
  };
  draw();
  return [article, () => (queued ||= Boolean(requestAnimationFrame(draw)))];
}

function requestBody(messages) {
  const system = $("system").value.trim();
  const body = {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
  for (const [name, value] of new FormData($("settings"))) if (value !== "") body[name] = Number(value);
  return JSON.stringify(body);
}

async function send() {
  const [text, images, turns] = [$("prompt").value.trim(), attached, history];
  if (inFlight || !(text || images.length)) return;
  if (!$("settings").checkValidity()) {
    showSettings(true);
    $("settings").reportValidity();
    return;
  }
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: images.length ? [...parts, { type: "text", text }] : text };
  const reply = { content: "", reasoning: "", tokens: 0, ending: "" };
  const asked = addArticle("user", ...images.map(picture), text);
  const [answered, redraw] = addReply(reply);
  $("prompt").value = "";
  setAttached([]);
  notify("");
  setInFlight(new AbortController());
  try {
    const options = { method: "POST", body: requestBody([...turns, question]), signal: inFlight.signal };
    for await (const { choices, usage } of chunks(await call("v1/chat/completions", options))) {
      reply.content += choices[0].delta.content ?? "";
      reply.reasoning += choices[0].delta.reasoning ?? "";
      reply.tokens = usage.completion_tokens;
      reply.lastAt = performance.now();
      reply.firstAt ??= reply.lastAt;
      reply.firstTokens ??= reply.tokens;
      if (choices[0].finish_reason === "length") reply.ending = "reached the token limit";
      redraw();
    }
    if (!model) connect();
  } catch (error) {
    reply.ending = error.name === "AbortError" ? "stopped" : "failed";
    if (reply.ending === "failed") notify(explain(error));
  }
  setInFlight(null);
  redraw();
  if (reply.tokens) {
    turns.push(question, { role: "assistant", content: reply.content });
  } else if (turns === history) {
    // Nothing came of it, so hand the message back to be mended or sent again.
    asked.remove();
    answered.remove();
    $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
    setAttached([...images, ...attached]);
  }
}

function setInFlight(controller) {
  inFlight = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  $("messages").setAttribute("aria-busy", Boolean(controller));
}

function setAttached(urls) {
  attached = urls;
  const buttons = urls.map((url, index) => {
    const button = Object.assign(element("button", picture(url)), { type: "button", title: "Remove" });
    button.setAttribute("aria-label", "Remove this image");
    button.onclick = () => setAttached(attached.toSpliced(index, 1));
    return button;
  });
  $("attached").replaceChildren(...buttons);
}

function attach(files) {
  for (const file of files) {
    if (!model?.accepts_images) return notify("This model does not take images.");
    if (!$("files").accept.split(",").includes(file.type)) {
      notify(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
      continue;
    }
    const reader = new FileReader();
    reader.onload = () => setAttached([...attached, reader.result]);
    reader.readAsDataURL(file);
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("settings").onsubmit = (event) => event.preventDefault();
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
};
$("prompt").onpaste = ({ clipboardData }) => clipboardData.getData("text") || attach(clipboardData.files);
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
$("stop").onclick = () => inFlight?.abort();
$("clear").onclick = () => {
  inFlight?.abort();
  history = [];
  $("messages").replaceChildren();
  notify("");
  $("prompt").focus();
};
$("toggle").onclick = () => showSettings($("settings").hidden);
$("key").onchange = connect;

showSettings(innerWidth > 700);
await connect();
showLoad();
