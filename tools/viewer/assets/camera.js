// Pan and zoom, by mouse, wheel, touch or command.

const MARGIN = { x: 14, y: 10 };
const [SMALLEST_ZOOM, LARGEST_FIT, LARGEST_ZOOM] = [0.02, 1.25, 4];
export const READABLE_ZOOM = 0.8;
const DRAG_THRESHOLD = 4;

const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

export class Camera {
  x = 0;
  y = 0;
  zoom = 1;
  // Whether the last press moved the picture, and so was not a click.
  dragged = false;
  // Whether nothing has moved since the picture was fitted.
  isFitted = true;
  #pointers = new Map();

  // `controls` lie over the top of the canvas.
  constructor(canvas, world, controls) {
    Object.assign(this, { canvas, world, controls });
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => {
      this.dragged = false;
      if (event.button < 2) this.#pointers.set(event.pointerId, this.#local(event));
    });
    window.addEventListener("pointermove", (event) => this.#drag(event));
    for (const type of ["pointerup", "pointercancel"]) {
      window.addEventListener(type, (event) => this.#pointers.delete(event.pointerId));
    }
  }

  pan(dx, dy) {
    this.isFitted &&= Math.hypot(dx, dy) < 1;
    this.x += dx;
    this.y += dy;
    this.world.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.zoom})`);
  }

  zoomBy(factor, [x, y] = [this.canvas.clientWidth / 2, this.canvas.clientHeight / 2]) {
    const change = clamp(this.zoom * factor, SMALLEST_ZOOM, LARGEST_ZOOM) / this.zoom;
    this.zoom *= change;
    this.pan((x - this.x) * (1 - change), (y - this.y) * (1 - change));
  }

  // Show everything, or with `readable` as much from the top as can be read.
  fit({ readable = false } = {}) {
    const { x, y, width, height } = this.world.getBBox();
    const box = { x: x + width / 2, y: y + height / 2, width, height };
    const room = this.room();
    this.zoom = clamp(this.#zoomFor(box), readable ? READABLE_ZOOM : SMALLEST_ZOOM, LARGEST_FIT);
    const spare = Math.max(0, room.height - height * this.zoom);
    this.x = this.canvas.clientWidth / 2 - box.x * this.zoom;
    this.y = room.top + spare / 2 - y * this.zoom;
    this.pan(0, 0);
    this.isFitted = readable;
  }

  // Move as little as it takes to show `box` at a readable size. Of a large one, show the top.
  reveal(box, { centre = false } = {}) {
    const wanted = Math.max(READABLE_ZOOM, Math.min(this.zoom, this.#zoomFor(box)));
    this.zoomBy(wanted / this.zoom, [this.x + box.x * this.zoom, this.y + box.y * this.zoom]);
    const room = this.room();
    const [width, height] = [box.width * this.zoom, box.height * this.zoom];
    const left = this.x + box.x * this.zoom - width / 2 - MARGIN.x;
    const top = this.y + box.y * this.zoom - height / 2 - room.top;
    const [spareX, spareY] = [room.width - width, room.height - height];
    const toX = centre || spareX < 0 ? spareX / 2 : clamp(left, 0, spareX);
    const toY = Math.max(0, centre ? spareY / 2 : clamp(top, 0, spareY));
    this.pan(toX - left, toY - top);
  }

  room() {
    const top = this.controls.offsetTop + this.controls.offsetHeight + MARGIN.y;
    return {
      top,
      width: this.canvas.clientWidth - 2 * MARGIN.x,
      height: this.canvas.clientHeight - top - MARGIN.y,
    };
  }

  #zoomFor({ width, height }) {
    const room = this.room();
    return Math.min(room.width / (width || 1), room.height / (height || 1));
  }

  #local(event) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  // A pinch on a touchpad arrives as a wheel event with Ctrl.
  #wheel(event) {
    event.preventDefault();
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 24;
    const [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
    if (event.ctrlKey || event.metaKey) {
      this.zoomBy(Math.exp(-clamp(dy, -25, 25) / 100), this.#local(event));
    } else if (event.shiftKey) this.pan(-dx - dy, 0);
    else this.pan(-dx, -dy);
  }

  #drag(event) {
    const last = this.#pointers.get(event.pointerId);
    if (!last) return;
    const now = this.#local(event);
    const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
    if (!this.dragged && distance(now, last) < DRAG_THRESHOLD) return;
    this.dragged = true;
    this.#pointers.set(event.pointerId, now);
    const other = [...this.#pointers.values()].find((point) => point !== now);
    if (other) this.zoomBy(distance(now, other) / (distance(last, other) || 1), other);
    else this.pan(now[0] - last[0], now[1] - last[1]);
  }
}
