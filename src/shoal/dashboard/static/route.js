// The address after the # says which page is shown, with its filters, so that each view can be bookmarked.

import { query } from "./api.js";

export function current() {
  const [, path, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [section, id] = path.split("/");
  const params = Object.fromEntries(new URLSearchParams(search));
  return { path, section, id: id && new URLSearchParams(id).keys().next().value, params };
}

export const link = (section, id, params = {}) => `#/${section}${id ? `/${encodeURIComponent(id)}` : ""}${query(params)}`;

/** Change the filters of the page, with no new entry in the history. */
export function choose(changes) {
  const { section, id, params } = current();
  history.replaceState(null, "", link(section, id, { ...params, page: null, ...changes }));
  refresh();
}

export const refresh = () => dispatchEvent(new Event("refresh"));
