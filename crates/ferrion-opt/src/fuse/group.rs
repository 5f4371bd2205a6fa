//! A group: the statements that one launch computes.

use super::body::Body;
use super::emit::Emitted;
use super::{Context, Launch, loops, splice};
use ferrion_ir::program::{Buffer, Use, tensor_uses};
use std::collections::BTreeSet;

#[derive(Clone)]
pub enum Group<'a> {
    /// It gets a kernel of its own.
    Formulas(Body),
    Ready(Ready<'a>),
}

/// A ready kernel, with formulas at some of its tensors.
#[derive(Clone)]
pub struct Ready<'a> {
    pub statement: usize,
    pub launch: &'a Launch,
    pub uses: Vec<Use>,
    /// For each tensor, what takes the place of its accesses. An epilogue has stores. A prologue's value is
    /// that of its one store, which never happens.
    pub ports: Vec<Option<Body>>,
}

impl<'a> Ready<'a> {
    pub fn new(statement: usize, launch: &'a Launch) -> Self {
        Ready {
            statement,
            launch,
            uses: tensor_uses(&launch.kernel),
            ports: vec![None; launch.tensors.len()],
        }
    }
}

impl Group<'_> {
    pub fn reads(&self) -> BTreeSet<Buffer> {
        let loads = |body: &Body| Vec::from_iter(body.loads().map(|load| load.0));
        match self {
            Group::Formulas(body) => loads(body).into_iter().collect(),
            Group::Ready(Ready { launch, uses, ports, .. }) => (0..ports.len())
                .flat_map(|at| match &ports[at] {
                    Some(body) => loads(body),
                    None => Vec::from_iter(uses[at].reads.then_some(launch.tensors[at].buffer)),
                })
                .collect(),
        }
    }

    /// A buffer is listed for each store or tensor.
    pub fn writes(&self) -> Vec<Buffer> {
        let stores = |body: &Body| Vec::from_iter(body.stores.iter().map(|store| store.buffer));
        match self {
            Group::Formulas(body) => stores(body),
            Group::Ready(Ready { launch, uses, ports, .. }) => (0..ports.len())
                .filter(|&at| uses[at].writes)
                .flat_map(|at| ports[at].as_ref().map_or(vec![launch.tensors[at].buffer], stores))
                .collect(),
        }
    }

    pub fn origins(&self) -> BTreeSet<usize> {
        match self {
            Group::Formulas(body) => body.origins.clone(),
            Group::Ready(ready) => ready
                .ports
                .iter()
                .flatten()
                .flat_map(|body| body.origins.clone())
                .chain([ready.statement])
                .collect(),
        }
    }

    pub fn config(&self) -> Option<&str> {
        if let Group::Ready(ready) = self { ready.launch.config.as_deref() } else { None }
    }

    /// Its statements' names, which profilers show.
    fn name(&self, context: &Context<'_>) -> String {
        const MOST_NAMES: usize = 4;
        let ready = if let Group::Ready(ready) = self { Some(ready.statement) } else { None };
        let mut names: Vec<&str> = Vec::new();
        for name in ready.into_iter().chain(self.origins().into_iter().rev()) {
            let name = &context.graph.statements[name].name;
            if names.len() < MOST_NAMES && !names.contains(&name.as_str()) {
                names.push(name);
            }
        }
        names[usize::from(ready.is_some())..].reverse();
        names.join("_")
    }

    pub fn emit(&self, context: &Context<'_>) -> Emitted {
        let mut emitted = match self {
            Group::Formulas(body) => loops::emit(context, body),
            Group::Ready(ready) => splice::emit(context, ready),
        };
        emitted.kernel.name = self.name(context);
        emitted
    }
}
