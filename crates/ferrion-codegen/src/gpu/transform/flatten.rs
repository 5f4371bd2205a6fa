//! Makes one loop of a short loop of dots and the loop around it, such as a convolution's over channels and taps.
//! Loads and dots then run on from one outer turn into the next, and a cluster can share all of the turns.

use ferrion_ir::{BinaryOp, DType, Inst, Kernel, Number, Op, Type, Value};
use ferrion_opt::analysis::Uses;
use ferrion_opt::passes::{Pass, Rewriter};

/// A longer loop loses little by starting anew.
const MOST_INNER_TURNS: i128 = 64;

pub fn flatten(mut kernel: Kernel) -> Kernel {
    loop {
        let uses = Uses::of(&kernel);
        let pair = kernel.walk(kernel.body).into_iter().find_map(|outer| Pair::of(&kernel, &uses, outer));
        let Some(mut pair) = pair else { return kernel };
        kernel = Rewriter::run(&kernel, &mut pair);
    }
}

/// A loop with constant bounds.
#[derive(Clone, Copy)]
struct Range {
    inst: Inst,
    begin: i128,
    step: i128,
    turns: i128,
}

impl Range {
    fn of(kernel: &Kernel, inst: Inst) -> Option<Range> {
        let Op::For { begin, end, step, .. } = kernel.insts[inst].op else { return None };
        let [begin, end, step] = [begin, end, step].map(|bound| kernel.constant(bound).map(Number::as_int));
        let (begin, step) = (begin?, step.filter(|&step| step > 0)?);
        let turns = (end? - begin + step - 1) / step;
        (1..1 << 20).contains(&turns).then_some(Range { inst, begin, step, turns })
    }

    fn index(self, rw: &mut Rewriter<'_>, turn: Value) -> Value {
        let body = rw.old.insts[self.inst].op.regions()[0];
        let turn = rw.cast(turn, rw.old.dtype(rw.old.regions[body].params[0]));
        let [begin, step] = [self.begin, self.step].map(|number| rw.int_like(number, turn));
        let distance = rw.binary(BinaryOp::Mul, turn, step);
        rw.binary(BinaryOp::Add, begin, distance)
    }
}

struct Pair {
    outer: Range,
    inner: Range,
    /// The inner loop's turn, while the outer body is being copied.
    turn: Option<Value>,
}

impl Pair {
    fn of(kernel: &Kernel, uses: &Uses, outer: Inst) -> Option<Pair> {
        let op = |inst: &Inst| &kernel.insts[*inst].op;
        let outer = Range::of(kernel, outer)?;
        let region = &kernel.regions[op(&outer.inst).regions()[0]];
        let (last, before) = region.insts.split_last()?;
        let inner = Range::of(kernel, *last).filter(|inner| inner.turns <= MOST_INNER_TURNS)?;
        let Op::For { inits, body, .. } = op(last) else { return None };
        let is_pure = |inst: &Inst| {
            op(inst).regions().is_empty() && (!op(inst).has_effect() || matches!(op(inst), Op::Assert { .. }))
        };
        // What stands before the inner loop is repeated in each of its turns.
        let is_index = |inst: &Inst| {
            let is_cheap = op(inst).is_elementwise() || matches!(op(inst), Op::View { .. });
            let suits = |&result: &Value| {
                kernel.ty(result).elements() == 1 || (is_cheap && !kernel.dtype(result).is_float())
            };
            is_pure(inst) && kernel.insts[*inst].results.iter().all(suits)
        };
        let turn = &kernel.regions[*body].insts;
        let passes_through = inits[..] == region.params[1..]
            && inits.iter().all(|&init| uses.count(init) == 1)
            && region.yields == kernel.insts[*last].results;
        let multiplies = turn.iter().any(|inst| matches!(op(inst), Op::Dot { .. }));
        (passes_through && multiplies && before.iter().all(is_index) && turn.iter().all(is_pure))
            .then_some(Pair { outer, inner, turn: None })
    }
}

impl Pass for Pair {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        match (rw.op(inst), self.turn) {
            (Op::For { inits, body, .. }, _) if inst == self.outer.inst => {
                let [begin, end, step, each] = [0, self.outer.turns * self.inner.turns, 1, self.inner.turns]
                    .map(|number| rw.full(Number::from_int(DType::I32, number), &[]));
                let types =
                    [Type::scalar(DType::I32)].into_iter().chain(inits.iter().map(|&init| rw.ty(init)));
                let body = rw.build_region(types.collect(), |rw, params| {
                    self.turn = Some(rw.binary(BinaryOp::Rem, params[0], each));
                    let turn = rw.binary(BinaryOp::Div, params[0], each);
                    let index = self.outer.index(rw, turn);
                    rw.inline(self, body, &[&[index], &params[1..]].concat())
                });
                rw.replace(self, inst, Op::For { begin, end, step, inits, body });
            }
            (Op::For { inits, body, .. }, Some(turn)) if inst == self.inner.inst => {
                let index = self.inner.index(rw, turn);
                let yields = rw.inline(self, body, &[&[index], &inits[..]].concat());
                rw.bind_all(&rw.old.insts[inst].results, &yields);
            }
            _ => {
                rw.copy(self, inst);
            }
        }
    }
}
