// A reply's tokens, each perhaps shaded by a monitor's reading. Vue writes every text as text.
export default {
  props: ["tokens"],
  template: `
    <div class="tokens" dir="auto"><span v-for="token in tokens" :title="token.detail"
      :class="{ shaded: token.share !== null }" :style="{ '--share': token.share }">{{ token.text }}</span></div>`,
};
