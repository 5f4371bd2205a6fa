//! Which values have a derivative. A value is *varied* if it depends on a tensor whose gradient is wanted, and
//! *active* if a gradient also reaches it.

use super::nest::all_values;
use crate::analysis::gradients::Graph;
use ferrion_ir::{Kernel, Op, SecondaryMap, Tensor, Value};

pub type Marked = SecondaryMap<Value, bool>;

pub struct Activity {
    /// The values that each one's gradient passes to.
    pub inputs: SecondaryMap<Value, Vec<Value>>,
    origins: Vec<Value>,
}

fn reach(edges: &SecondaryMap<Value, Vec<Value>>, mut pending: Vec<Value>) -> Marked {
    let mut reached = Marked::new();
    while let Some(value) = pending.pop() {
        if !std::mem::replace(&mut reached[value], true) {
            pending.extend(&edges[value]);
        }
    }
    reached
}

impl Activity {
    pub fn of(kernel: &Kernel, is_wanted: &dyn Fn(Tensor) -> bool) -> Activity {
        let (graph, mut activity) =
            (Graph::of(kernel), Activity { inputs: SecondaryMap::new(), origins: Vec::new() });
        for value in all_values(kernel) {
            activity.inputs[value] = graph.inputs(value);
            let access = kernel.op(value).and_then(Op::access);
            activity.origins.extend(access.is_some_and(|access| is_wanted(access.tensor)).then_some(value));
        }
        activity
    }

    /// What a change of `values` changes.
    pub fn after(&self, values: Vec<Value>) -> Marked {
        let mut outputs = SecondaryMap::<Value, Vec<Value>>::new();
        for (value, inputs) in self.inputs.iter() {
            inputs.iter().for_each(|&input| outputs[input].push(value));
        }
        reach(&outputs, values)
    }

    pub fn varied(&self) -> Marked {
        self.after(self.origins.clone())
    }

    /// Given that the tensors for which `is_seeded` holds get a gradient.
    pub fn active(&self, kernel: &Kernel, is_seeded: &dyn Fn(Tensor) -> bool) -> Marked {
        let written = kernel.walk(kernel.body).into_iter().filter_map(|inst| match &kernel.insts[inst].op {
            Op::Store(access, value) | Op::Atomic { access, value, .. } => {
                is_seeded(access.tensor).then_some(*value)
            }
            _ => None,
        });
        let (mut active, varied) = (reach(&self.inputs, written.collect()), self.varied());
        active.iter_mut().for_each(|(value, is_active)| *is_active &= varied[value]);
        active
    }
}
