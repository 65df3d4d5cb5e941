/** Shows the widget of nbmonitor/view/widget.py. */

import type { RenderProps } from "@anywidget/types";
import { LiveDashboard } from "./live";
import { noteWidget } from "./standby";
import { modelTransport, type Traits } from "./transports/model";

export function showWidget({ model, el }: Pick<RenderProps<Traits>, "model" | "el">): () => void {
  const { viewId } = model.get("_options");
  el.style.width = "100%";
  noteWidget(viewId);
  const live = new LiveDashboard(el, modelTransport(model), viewId);
  return () => live.remove();
}
