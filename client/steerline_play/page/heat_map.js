// A grid of shaded cells. It is one stop for Tab, and the arrow keys move within it. Vue writes every text as text.
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export default {
  props: ["label", "corner", "rows", "columns", "cells", "darkest", "hint", "canPick", "startsAtTheEnd"],
  emits: ["pick"],
  data: () => ({ row: 0, column: 0, isPointedAt: false }),
  template: `
    <div class="heat-map">
      <div class="heat-map-detail">{{ detail }}</div>
      <div class="heat-map-scroll" tabindex="-1" ref="scroll">
        <table role="grid" :aria-label="label" :class="{ pickable: canPick }" @keydown="onKey">
          <thead>
            <tr>
              <th class="corner">{{ corner }}</th>
              <th v-for="name in columns" scope="col" :title="name">{{ name }}</th>
            </tr>
          </thead>
          <tbody ref="body">
            <tr v-for="(name, row) in rows">
              <th scope="row">{{ name }}</th>
              <td v-for="(cell, column) in cells[row]" role="gridcell"
                  :tabindex="isCurrent(row, column) ? 0 : -1" :aria-label="cell?.detail"
                  :class="{ empty: !cell, noise: cell?.is_noise }" :style="shade(cell)"
                  @mouseenter="pointAt(row, column)" @focus="pointAt(row, column)" @click="pick(row, column)"
              >{{ cell?.text }}</td>
            </tr>
          </tbody>
        </table>
      </div>
    </div>`,
  computed: {
    detail() {
      const cell = this.cells[this.row]?.[this.column];
      return this.isPointedAt && cell ? cell.detail : this.hint;
    },
  },
  watch: {
    columns(now, before) {
      const areOthers = JSON.stringify(now) !== JSON.stringify(before);
      if (areOthers) this.$nextTick(this.showStart);
    },
  },
  mounted() {
    this.showStart();
  },
  methods: {
    showStart() {
      this.$refs.scroll.scrollLeft = this.startsAtTheEnd ? this.$refs.scroll.scrollWidth : 0;
    },
    isCurrent(row, column) {
      return row === this.row && column === this.column;
    },
    shade(cell) {
      if (!cell) return {};
      const share = Math.abs(cell.value) / this.darkest;
      return { "--share": share, "--hue": cell.value < 0 ? "var(--negative)" : "var(--positive)" };
    },
    pointAt(row, column) {
      Object.assign(this, { row, column, isPointedAt: true });
    },
    pick(row, column) {
      if (this.canPick && this.cells[row][column]) this.$emit("pick", { row, column });
    },
    onKey(event) {
      const row = event.target.parentElement.sectionRowIndex;
      const column = event.target.cellIndex - 1; // the row's heading comes first
      if (event.key in MOVES) {
        const [down, right] = MOVES[event.key];
        this.$refs.body.rows[row + down]?.querySelectorAll("td")[column + right]?.focus();
        event.preventDefault();
      } else if (event.key === "Enter" || event.key === " ") {
        this.pick(row, column);
        event.preventDefault();
      }
    },
  },
};
