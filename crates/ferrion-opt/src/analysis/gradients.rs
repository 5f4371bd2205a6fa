//! Which tensors a gradient would reach from each one that a kernel writes.
//!
//! As in PyTorch, a gradient follows values, and stops at comparisons, indices, masks and conversions to integers.
//! It stops at `Detach`, and goes to a `Rule`'s inputs. It passes through a float's bits, which formulas such as `copysign` compute on.

use ferrion_ir::{Access, DType, Definition, Inst, Kernel, Op, Region, Snippet, Tensor, Value};
use std::collections::{BTreeSet, HashMap, HashSet};

pub struct Flow {
    pub written: Tensor,
    pub sources: BTreeSet<Tensor>,
    /// Whether it is written at addresses that the kernel computes, and so only stands for what is written.
    pub by_address: bool,
}

/// One flow for each tensor that `kernel` writes.
pub fn flows(kernel: &Kernel) -> Vec<Flow> {
    let graph = Graph::of(kernel);
    let mut written: BTreeSet<Tensor> = graph.writes.iter().map(|(access, _)| access.tensor).collect();
    written.extend(graph.snippets.iter().flat_map(|snippet| &snippet.tensors));
    written.into_iter().map(|tensor| graph.flow(tensor)).collect()
}

pub(crate) struct Graph<'k> {
    kernel: &'k Kernel,
    owners: HashMap<Region, Inst>,
    writes: Vec<(&'k Access, Value)>,
    snippets: Vec<&'k Snippet>,
}

impl<'k> Graph<'k> {
    pub fn of(kernel: &'k Kernel) -> Self {
        let mut graph = Graph { kernel, owners: HashMap::new(), writes: Vec::new(), snippets: Vec::new() };
        for inst in kernel.walk(kernel.body) {
            let op = &kernel.insts[inst].op;
            graph.owners.extend(op.regions().into_iter().map(|region| (region, inst)));
            if let Op::Store(access, value) | Op::Atomic { access, value, .. } = op {
                graph.writes.push((access, *value));
            } else if let Op::Snippet(snippet) = op {
                graph.snippets.push(snippet);
            }
        }
        graph
    }

    fn flow(&self, written: Tensor) -> Flow {
        let writes = self.writes.iter().filter(|(access, _)| access.tensor == written);
        let by_address = writes.clone().any(|(access, _)| access.base.is_some());
        let mut pending: Vec<Value> = writes.map(|&(_, value)| value).collect();
        let (mut seen, mut sources) = (HashSet::new(), BTreeSet::new());
        for snippet in self.snippets.iter().filter(|snippet| snippet.tensors.contains(&written)) {
            pending.extend(&snippet.arguments);
            sources.extend(&snippet.tensors);
        }
        while let Some(value) = pending.pop() {
            if seen.insert(value) {
                match self.kernel.op(value) {
                    Some(Op::Snippet(snippet)) => sources.extend(&snippet.tensors),
                    op => sources.extend(op.and_then(Op::access).map(|access| access.tensor)),
                }
                pending.extend(self.inputs(value));
            }
        }
        Flow { written, sources, by_address }
    }

    /// The values that a gradient of `value` passes to.
    pub fn inputs(&self, value: Value) -> Vec<Value> {
        let kernel = self.kernel;
        let (inst, position) = match kernel.values[value].definition {
            Definition::Result(inst, position) => (inst, position),
            Definition::Param(region, position) => {
                let inst = self.owners[&region];
                match (&kernel.insts[inst].op, position) {
                    (Op::For { .. }, 0) => return Vec::new(),
                    (Op::For { .. }, _) => (inst, position - 1),
                    _ => (inst, position % kernel.insts[inst].results.len()),
                }
            }
        };
        let op = &kernel.insts[inst].op;
        let yielded = |region: &Region| kernel.regions[*region].yields[position];
        match op {
            Op::Load(access) | Op::Atomic { access, .. } => {
                let set = |access: &Access| kernel.tensors[access.tensor].alias_set;
                self.writes
                    .iter()
                    .filter(|(write, _)| set(write) == set(access))
                    .map(|write| write.1)
                    .collect()
            }
            Op::Compare(..) | Op::Detach(_) => Vec::new(),
            Op::Cast(_) if kernel.dtype(value) == DType::Bool => Vec::new(),
            Op::Rule { inputs, .. } => inputs.clone(),
            Op::Cast(source) if kernel.dtype(*source).is_float() && !kernel.dtype(value).is_float() => {
                Vec::new()
            }
            Op::Select { on_true, on_false, .. } => vec![*on_true, *on_false],
            Op::Gather { source, .. } => vec![*source],
            Op::For { inits, body, .. } | Op::While { inits, body, .. } => {
                vec![inits[position], yielded(body)]
            }
            Op::Reduce { inputs, .. } | Op::Scan { inputs, .. } => {
                op.regions().iter().map(yielded).chain([inputs[position]]).collect()
            }
            Op::If { .. } | Op::Composite(_) => op.regions().iter().map(yielded).collect(),
            _ => op.operands(),
        }
    }
}
