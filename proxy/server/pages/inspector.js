// Text from models and clients is only ever set as text. Elements are changed in place, and never made anew, so that
// focus, selections and clicks outlive each refresh.
const $ = id => document.getElementById(id);
const rows = new Map(); // by request id
let pinned = "", shownId = "", key = "", keptIds = new Set(), latestRefresh = 0, isPointerDown = false;

const LABELS = { reasoning: "reasoning", answer: "answer", call: "tool call", held: "held" };
const soughtWords = () => $("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
const duration = ms => (ms ?? null) === null ? "" : ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
const isRunning = request => request.duration_ms === null;
const hasSelection = element => !getSelection().isCollapsed && getSelection().containsNode(element, true);

function setText(element, text) {
  const node = element.firstChild;
  if (node && text.startsWith(node.data)) { if (text !== node.data) node.appendData(text.slice(node.length)); }
  else if (!node || !($("request").contains(element) && hasSelection(element))) element.textContent = text;
}

// Gives `parent` one child for each item.
function fill(parent, items, newChild, update) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  items.forEach((item, n) => update(parent.children[n] ?? parent.appendChild(newChild()), item));
}

function statusOf(request) {
  if (isRunning(request)) return request.waits_for === "queue" ? "queued" : "running";
  return `${request.status} ${request.status === 499 ? "client left" : request.finish ?? ""}`.trim();
}

function reasonOf(request) {
  if (request.waits_for === "queue") return `Waiting in the queue of "${request.upstream}", whose slots are all taken (max_concurrent)`;
  if (request.waits_for === "probe") return `Waiting for a probe, which shows how replies from "${request.upstream}" begin`;
  if (request.waits_for === "read_ahead") return `Waiting for "${request.upstream}", which is reading ahead`;
  if (request.waits_for === "loading") return `Waiting for "${request.upstream}" to load the model`;
  if (isRunning(request) && request.upstream && request.ttft_ms === null) return `Waiting for "${request.upstream}" to begin`;
  if (request.status === 499) return request.reason || "The client left before the reply was complete";
  const withoutText = { relay: "Relayed: no rule applies, and its text is not kept", discovery: "Answered by the proxy" };
  return request.reason || (withoutText[request.api] ?? "");
}

function factsOf(request) {
  const hasOwnApi = request.client_api !== "openai" && request.api !== "relay";
  return Object.entries({
    "Id": [request.id, ...request.other_ids].join(", "),
    "Status": statusOf(request),
    "Model": request.model,
    "API": hasOwnApi ? request.client_api : request.api === "refused" ? "" : request.api,
    "Route": request.route === null ? "" : `routes[${request.route}]`,
    "Upstream": request.upstream,
    "Belief": request.belief,
    "Mends": request.mends?.join(", "),
    "Tools": request.tools_as_text && "as text",
    "Repairs": request.repairs?.join(", "),
    "Asked again": request.asked_again?.join(", "),
    "Thought cut": request.thought_cut,
    "Recovered calls": request.recovered_calls,
    "Start string": { true: "matched", false: "missed" }[request.start_matched],
    "Session": request.session,
    "First answer": duration(request.first_answer_ms),
  }).filter(([, value]) => value);
}

// Each step's times and counts are its own, so that a cold first try cannot pass for a cached one.
function showSteps(steps) {
  $("steps").hidden = !steps.length;
  fill($("steps").tBodies[0], steps, () => document.createElement("tr"), (row, step) => {
    const counts = [step.prompt_tokens, step.cached_tokens, step.output_tokens].map(count => count?.toLocaleString("en") ?? "");
    const cells = [step.name, duration(step.began_ms), duration(step.duration_ms), duration(step.ttft_ms), ...counts, step.result];
    fill(row, cells, () => document.createElement("td"), (cell, text) => {
      cell.dataset.label = $("steps").tHead.rows[0].cells[cell.cellIndex].textContent.trim();
      setText(cell, text);
    });
  });
}

function newRow(id) {
  const row = Object.assign(document.createElement("tr"), { tabIndex: 0 });
  const choose = () => {
    pinned = pinned === id && !hasSelection(row) ? "" : id;
    refresh();
  };
  const open = async () => {
    pinned = id;
    await refresh();
    $("upstream").focus();
  };
  row.onclick = choose;
  row.onkeydown = event => {
    const action = { "Enter": choose, " ": choose, "ArrowRight": open }[event.key];
    if (action) { event.preventDefault(); action(); }
  };
  return row;
}

function showRows(requests) {
  for (const request of requests.toReversed()) {
    if (!rows.has(request.id)) {
      if (isPointerDown) continue; // a new row would move the one that is being clicked
      $("rows").prepend(rows.set(request.id, newRow(request.id)).get(request.id));
    }
    const row = rows.get(request.id), time = new Date(request.time * 1000).toLocaleTimeString("en-GB");
    const cells = [time, statusOf(request), request.id, request.path, request.model ?? "", request.profile ?? "",
      duration(request.elapsed_ms), reasonOf(request)];
    fill(row, cells, () => document.createElement("td"), setText);
    row.className = request.error || request.fault || request.status >= 400 ? "failed" : "";
    row.dataset.words = [...cells, request.method, ...factsOf(request).flat(), ...request.found].join(" ").toLowerCase();
  }
  for (const [id, row] of rows) {
    const isInUse = isPointerDown || id === pinned || row.contains(document.activeElement) || hasSelection(row);
    if (!isInUse && !requests.some(request => request.id === id)) { row.remove(); rows.delete(id); }
  }
  applyFilter();
}

// Unless a request is pinned, a filter shows its latest match.
function wantedId() {
  if (pinned || !soughtWords().length) return pinned;
  return [...rows].findLast(([id, row]) => !row.hidden && keptIds.has(id))?.[0] ?? "";
}

function applyFilter() {
  for (const row of rows.values()) row.hidden = !soughtWords().every(word => row.dataset.words.includes(word));
}

function showRequest(request, texts) {
  const error = texts.client.findLast(([kind]) => kind === "error")?.[1];
  const saying = error === undefined && request.finish ? "To one of the requests, the upstream said" : "The upstream said";
  const said = texts.upstream_errors.map(words => `${saying}: ${words}`);
  const isHolding = isRunning(request) && texts.upstream.at(-1)?.[0] === "held";
  const own = error === undefined ? reasonOf(request) : texts.upstream_errors.includes(error) ? "" : error;
  setText($("notes"), [own, ...said, isHolding && "Text is held: for a start string, or while it may be a call or a thought",
    texts.shortened && "Only the beginning and the end are kept"].filter(Boolean).join("\n"));
  $("notes").className = error === undefined ? "" : "failed";
  fill($("why"), texts.why, () => document.createElement("li"), setText);
  showSteps(texts.steps);
  const newFact = () => {
    const pair = document.createElement("div");
    pair.append(document.createElement("dt"), document.createElement("dd"));
    return pair;
  };
  fill($("facts"), factsOf(request), newFact, (pair, fact) => fact.forEach((text, n) => setText(pair.children[n], `${text}`)));
  const lastError = error === undefined ? [] : texts.upstream_errors.slice(-1).map(words => ["error", words]);
  for (const [side, pieces] of [["upstream", [...texts.upstream, ...lastError]], ["client", texts.client]]) {
    fill($(side), pieces, () => document.createElement("span"), (span, [kind, text]) => {
      span.className = kind;
      if (LABELS[kind]) span.dataset.label = LABELS[kind];
      else delete span.dataset.label;
      setText(span, text);
    });
  }
}

// The panes show the request that the user chose or filtered for, or none. `askedFor` is the id that was fetched.
function show({ requests, chosen }, askedFor) {
  if (!pinned && hasSelection($("request"))) pinned = shownId; // another request's text would end the selection
  keptIds = new Set(requests.map(request => request.id));
  showRows(requests);
  const wanted = wantedId(), hasNoMatch = !wanted && soughtWords().length > 0;
  const shown = hasNoMatch ? undefined : requests.find(({ id }) => id === chosen?.id && id === (wanted || id));
  if (wanted && !shown && wanted !== askedFor) return refresh();
  setText($("state"), pinned && !shown ? "the pinned request is no longer kept; press Esc to follow the latest"
    : pinned ? "pinned; click the row again, or press Esc, to follow the latest"
    : hasNoMatch ? "no request matches the filter"
    : shown ? "live, following the latest" : "no requests yet");
  $("request").hidden = !shown && !(pinned && pinned === shownId);
  for (const [id, row] of rows) row.ariaCurrent = id === (shown?.id ?? pinned);
  if (shown) {
    if (shown.id !== shownId && hasSelection($("request"))) getSelection().removeAllRanges();
    shownId = shown.id;
    showRequest(shown, chosen);
  }
}

// The upstream's text is copied to the letter. The client's parts came in separate fields, so each gets its label.
function textToCopy(side) {
  if (side === "upstream") return $(side).textContent;
  const parts = [...$(side).children].filter(span => span.textContent.trim());
  return parts.map(span => `[${span.dataset.label ?? span.className}]\n${span.textContent}`).join("\n\n");
}

async function copy(button) {
  const text = textToCopy(button.dataset.copies);
  const put = event => { event.clipboardData.setData("text/plain", text); event.preventDefault(); };
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch { // a page on plain http has no clipboard object, unless it is on localhost
    addEventListener("copy", put);
    button.textContent = document.execCommand("copy") ? "Copied" : "The browser refused";
    removeEventListener("copy", put);
  }
  setTimeout(() => { button.textContent = "Copy"; }, 2000);
}

function showKeyProblem(problem) {
  setText($("problem"), problem);
  $("key").ariaInvalid = Boolean(problem);
}

async function refresh() {
  const number = ++latestRefresh;
  try {
    const id = wantedId(), query = new URLSearchParams({ id, find: soughtWords().join(" ") });
    const url = `${location.pathname.replace(/\/+$/, "")}/requests?${query}`;
    const response = await fetch(url, { headers: key ? { Authorization: `Bearer ${key}` } : {} });
    const data = await response.json();
    if (number !== latestRefresh) return;
    const needsKey = response.status === 401 || response.status === 403;
    $("login").hidden = !needsKey;
    showKeyProblem(!needsKey || !key ? "" : response.status === 401 ? "That key is wrong." : data.error.message);
    if (response.ok) show(data, id);
    else setText($("state"), needsKey ? "it needs a key from auth.api_keys" : data.error.message);
  } catch {
    setText($("state"), "the proxy does not answer");
  }
}

$("login").onsubmit = event => {
  event.preventDefault();
  key = String.fromCharCode(...new TextEncoder().encode($("key").value.trim())); // a header takes only bytes
  showKeyProblem("");
  refresh();
};
$("filter").oninput = () => { pinned = ""; refresh(); };
for (const button of document.querySelectorAll("[data-copies]")) button.onclick = () => copy(button);
onkeydown = event => { if (event.key === "Escape") { pinned = ""; getSelection().removeAllRanges(); refresh(); } };
$("list").onpointerdown = () => { isPointerDown = true; };
onpointerup = onpointercancel = onblur = () => { isPointerDown = false; };
(async function poll() { await refresh(); setTimeout(poll, 500); })();
