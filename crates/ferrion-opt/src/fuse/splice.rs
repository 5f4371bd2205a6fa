//! Writes prologues and epilogues into a ready kernel, in place of its loads and stores.

use super::Context;
use super::body::{Body, Term};
use super::count::Count;
use super::emit::{Arguments, Emitted, Lanes, Site};
use super::group::Ready;
use super::ports::unrepeated;
use crate::passes::{Pass, Rewriter};
use ferrion_ir::program::{Expr, Function};
use ferrion_ir::{
    Access, CompareOp, DType, EntityRef, Inst, Kernel, Number, Op, PrimaryMap, Size, Step, SymbolDef, Tensor,
};

struct Splicer<'a> {
    ready: &'a Ready<'a>,
    arguments: Arguments<'a>,
    /// The new number of each tensor that has no port.
    tensors: Vec<Option<Tensor>>,
}

pub fn emit(context: &Context<'_>, ready: &Ready<'_>) -> Emitted {
    let launch = ready.launch;
    let mut rw = Rewriter::new(&launch.kernel);
    let mut arguments = Arguments::new(context, ready.ports.iter().flatten());
    arguments.scalars.clone_from(&launch.scalars);
    settle_signature(context, ready, &mut rw.new);
    let old = std::mem::replace(&mut rw.new.tensors, PrimaryMap::new());
    let keep = |((mut tensor, view), port): ((ferrion_ir::TensorParam, _), &Option<Body>)| {
        port.is_none().then(|| {
            (tensor.alignment, tensor.wide) = arguments.placement(view);
            arguments.tensors.push(Clone::clone(view));
            rw.new.tensors.push(tensor)
        })
    };
    let tensors = old.values().cloned().zip(&launch.tensors).zip(&ready.ports).map(keep).collect();
    let mut splicer = Splicer { ready, arguments, tensors };
    rw.inline(&mut splicer, launch.kernel.body, &[]);
    splicer.arguments.finish(rw.new)
}

/// Compiles in the scalars that never change, and makes conditions of what the kernel relies on.
fn settle_signature(context: &Context<'_>, ready: &Ready<'_>, kernel: &mut Kernel) {
    let (sizes, launch) = (&context.sizes, ready.launch);
    let count = |size: Size| match size {
        Size::Const(size) => Count::from(size),
        Size::Param(scalar) => sizes.count(&launch.scalars[scalar.index()]),
    };
    let assume_multiple = |count: &Count, of: u64| {
        if count.over(&(of as i64).into()).is_none() {
            let rest = Expr::Apply(Function::Mod, vec![sizes.expr(count), (of as i64).into()]);
            sizes.assume(Expr::Apply(Function::Eq, vec![rest, 0.into()]));
        }
    };
    for (scalar, stated) in kernel.scalars.iter_mut().filter(|(_, stated)| stated.dtype == DType::I32) {
        let count = count(Size::Param(scalar));
        sizes.at_most(&count, &i64::from(i32::MAX).into());
        assume_multiple(&count, stated.multiple_of.into());
        stated.multiple_of = stated.multiple_of.max(count.multiple(16));
    }
    for condition in &kernel.conditions {
        let term = |(factor, scalars): &(i128, Vec<_>)| {
            scalars.iter().fold(Count::from(*factor as i64), |all, &it| all.times(&count(Size::Param(it))))
        };
        let sum = condition.terms.iter().map(term).fold(Count::default(), |sum, term| sum.plus(&term));
        match condition.multiple_of {
            Some(of) => assume_multiple(&sum, of),
            None => _ = sizes.at_most(&0.into(), &sum),
        }
    }
    for symbol in kernel.symbols.values() {
        if let SymbolDef::Covering { length, capacity } = *symbol {
            sizes.at_most(&count(Size::Param(length)), &(capacity as i64).into());
        }
    }
    let settle = |size: &mut Size| *size = count(*size).constant().map_or(*size, Size::Const);
    for (tensor, view) in kernel.tensors.values_mut().zip(&launch.tensors) {
        for (stated, actual) in
            tensor.sizes.iter().chain(&tensor.strides).zip(view.sizes.iter().chain(&view.strides))
        {
            let (stated, actual) = (count(*stated), sizes.count(actual));
            _ = sizes.at_most(&stated, &actual) && sizes.at_most(&actual, &stated);
        }
        // A dimension of 1 broadcasts, which code for an unknown size does not do.
        tensor.sizes.iter().for_each(|&size| _ = sizes.at_most(&2.into(), &count(size)));
        tensor.sizes.iter_mut().chain(&mut tensor.strides).for_each(settle);
    }
    for dim in &mut kernel.grid {
        [&mut dim.begin, &mut dim.end].into_iter().for_each(settle);
        if let Step::Index(step) = &mut dim.step {
            settle(step);
        }
    }
}

impl<'a> Splicer<'a> {
    /// Where `access` stands. Unless `is_bounded`, its indices are known not to be negative.
    fn site(
        &mut self,
        rw: &mut Rewriter<'_>,
        body: &'a Body,
        access: &Access,
        like: ferrion_ir::Value,
        is_bounded: bool,
    ) -> Site<'a> {
        let mut site = Site::new(body, rw.old.ty(like).axes.clone());
        site.whole_mask = Some(access.mask.map(|mask| rw.get(mask)));
        for (variable, &index) in access.indices.iter().enumerate().filter(|it| !body.extents[it.0].is(1)) {
            let (value, dims) = unrepeated(rw.old, index);
            let (value, axes) = (rw.get(value), site.axes_at(&dims));
            if access.mask.is_some() && (is_bounded || !dims.is_empty()) {
                let end = self.arguments.count(rw, &body.extents[variable], &axes);
                let (end, zero) = (rw.cast(end, rw.new.dtype(value)), rw.int_like(0, value));
                for (op, bound) in [(CompareOp::Lt, end), (CompareOp::Ge, zero)]
                    .into_iter()
                    .take(1 + usize::from(is_bounded))
                {
                    site.bounds.push(Lanes { value: rw.compare(op, value, bound), dims: dims.clone() });
                }
            }
            site.variables[variable] = Some(Lanes { value, dims });
        }
        site
    }
}

impl Pass for Splicer<'_> {
    fn inst(&mut self, rw: &mut Rewriter<'_>, inst: Inst) {
        let (old, ready) = (rw.old, self.ready);
        let data = &old.insts[inst];
        let port = data.op.access().and_then(|access| ready.ports[access.tensor.index()].as_ref());
        match (&data.op, port) {
            (Op::Param(scalar), _) => {
                let constant = match &ready.launch.scalars[scalar.index()] {
                    Expr::Number(number) => Op::Const(number.cast(old.dtype(data.results[0]))),
                    _ => data.op.clone(),
                };
                rw.replace(self, inst, constant);
            }
            (Op::Load(access), Some(body)) => {
                let (loaded, term) = (data.results[0], body.stores[0].value);
                let mut site = self.site(rw, body, access, loaded, true);
                let (lanes, all) =
                    (site.term(rw, &mut self.arguments, term), Vec::from_iter(0..site.axes.len()));
                let mut value = site.spread(rw, &lanes, &all);
                let is_masked = lanes.dims == all && matches!(body.terms[term].0, Term::Load(..));
                if let Some(mask) = access.mask.filter(|_| !is_masked) {
                    let zero = rw.full(Number::zero(old.dtype(loaded)), &site.axes);
                    value = rw.select(rw.get(mask), value, zero);
                }
                rw.bind(loaded, value);
            }
            (Op::Store(access, stored), Some(body)) => {
                let mut site = self.site(rw, body, access, *stored, false);
                let all = Vec::from_iter(0..site.axes.len());
                if let Some(term) = body.terms.iter().position(|term| term.0 == Term::Stored) {
                    site.values[term] = Some(Lanes { value: rw.get(*stored), dims: all.clone() });
                }
                site.stores(rw, &mut self.arguments, |_| Some(all.clone()));
            }
            _ => {
                let copy = rw.copy(self, inst);
                if let Op::Load(access) | Op::Store(access, _) | Op::Atomic { access, .. } =
                    &mut rw.new.insts[copy].op
                {
                    access.tensor =
                        self.tensors[access.tensor.index()].expect("a port has only loads or a store");
                }
            }
        }
    }
}
