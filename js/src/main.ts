/** The entry points of the bundle. */

export { showCopy } from "./copy";
export { showWidget } from "./widget";
