// Keeps a page up to date. Every page is whole without it.
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));
const local = (path) => new URL(path, location.origin); // Without any password in the address.

async function followLog(pre) {
  for (let offset = pre.dataset.offset, complete = false; !complete; await pause(1)) {
    const reply = await fetch(local(`${pre.dataset.follow}&offset=${offset}`)).catch(() => null);
    if (!reply?.ok) continue;
    const chunk = await reply.json();
    const wasAtEnd = innerHeight + scrollY >= document.body.scrollHeight - 40;
    pre.append(chunk.text);
    if (wasAtEnd) scrollTo(0, document.body.scrollHeight);
    ({ end: offset, complete } = chunk);
  }
}

async function refresh(main) {
  for (;;) {
    await pause(3);
    if (document.hidden || !getSelection().isCollapsed) continue;
    const reply = await fetch(local(location.pathname + location.search)).catch(() => null);
    if (!reply?.ok) continue;
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
    if (fresh.innerHTML !== main.innerHTML) main.replaceChildren(...fresh.childNodes);
  }
}

document.querySelectorAll("[data-follow]").forEach(followLog);
document.querySelectorAll("[data-refresh]").forEach(refresh);
