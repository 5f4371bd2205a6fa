//! Gives each statement a group, unless its readers had better compute its elements themselves.

use super::body::{Body, COLUMN, Level, ROW, Store, Term};
use super::cost::MOST_TERMS;
use super::count::Count;
use super::group::{Group, Ready};
use super::index::{Index, Source};
use super::{ALIGNMENT, Action, Context, Element, Memory, Place, Write};
use ferrion_ir::program::{Buffer, tensor_uses};
use ferrion_ir::{DType, SecondaryMap};

/// An element that takes no more operations than this is as cheap to compute again as to load.
const FREE_OPERATIONS: f64 = 8.0;
/// A formula that is computed several times keeps no more buffers alive than this.
const MOST_REPEATED_LOADS: usize = 4;
/// What repeating a formula may cost, as a share of a launch.
const SPARE_LAUNCH: f64 = 0.125;
/// Columns are joined in bands if there are at least this many rows, and too few columns to fill the device.
const LEAST_BANDED_ROWS: i64 = 256;
const COLUMNS_PER_PROCESSOR: i64 = 512;

#[derive(Clone, Default)]
struct Usage {
    /// How many of its elements are loaded, counting repeats. It is infinite if it must be in memory.
    loads: f64,
    writes: usize,
    last_write: usize,
}

struct Inliner<'c, 'a> {
    context: &'c mut Context<'a>,
    usage: SecondaryMap<Buffer, Usage>,
    formulas: SecondaryMap<Buffer, Option<Body>>,
    statement: usize,
}

pub fn groups<'a>(context: &mut Context<'a>) -> Vec<Group<'a>> {
    let (graph, usage) = (context.graph, usage(context));
    let mut inliner = Inliner { context, usage, formulas: SecondaryMap::new(), statement: 0 };
    let mut groups = Vec::new();
    for (position, statement) in graph.statements.iter().enumerate() {
        inliner.statement = position;
        match &statement.action {
            Action::Launch(launch) => groups.push(Group::Ready(Ready::new(position, launch))),
            Action::Write(write) => match inliner.body(write) {
                body if inliner.is_worth_inlining(&body) => {
                    let buffer = body.stores[0].buffer;
                    inliner.formulas[buffer] = Some(body);
                }
                body => groups.extend(inliner.in_bands(body).into_iter().map(Group::Formulas)),
            },
        }
    }
    groups
}

fn usage(context: &Context<'_>) -> SecondaryMap<Buffer, Usage> {
    fn note(element: &Element, lanes: f64, usage: &mut SecondaryMap<Buffer, Usage>) {
        match element {
            Element::Load(place) => {
                usage[place.buffer].loads += lanes;
                place.picks.iter().for_each(|pick| note(&pick.index, lanes, usage));
            }
            Element::Apply(_, operands) => operands.iter().for_each(|operand| note(operand, lanes, usage)),
            Element::Convert(operand, _) => note(operand, lanes, usage),
            Element::Number(..) | Element::Position(_) => {}
        }
    }
    let mut usage: SecondaryMap<Buffer, Usage> = SecondaryMap::new();
    for (position, statement) in context.graph.statements.iter().enumerate() {
        let mut written = Vec::new();
        match &statement.action {
            Action::Write(write) => {
                let lanes =
                    write.sizes.iter().map(|size| context.sizes.value(size).as_int() as f64).product();
                let picked = write.target.picks.iter().map(|pick| &pick.index);
                picked.chain([&write.value]).for_each(|element| note(element, lanes, &mut usage));
                written.push(write.target.buffer);
            }
            Action::Launch(launch) => {
                for (view, how) in launch.tensors.iter().zip(tensor_uses(&launch.kernel)) {
                    usage[view.buffer].loads = f64::INFINITY;
                    written.extend(how.writes.then_some(view.buffer));
                }
            }
        }
        for buffer in written {
            (usage[buffer].writes, usage[buffer].last_write) = (usage[buffer].writes + 1, position);
        }
    }
    usage
}

/// Whether `body` gives each element of one buffer in turn, and does nothing else.
pub fn fills_buffer(context: &Context<'_>, body: &Body) -> bool {
    let ([store], [extent]) = (&body.stores[..], &body.extents[..]) else { return false };
    store.is_plain()
        && store.address == Index::of(Source::Variable(0), extent)
        && context.buffers[store.buffer].elements == *extent
}

impl Inliner<'_, '_> {
    fn body(&self, write: &Write) -> Body {
        let sizes = &self.context.sizes;
        let all: Vec<Count> = write.sizes.iter().map(|size| sizes.count(size)).collect();
        let (kept, reduced) = all.split_at(all.len() - write.reduction.map_or(0, |reduction| reduction.1));
        let reduction = write.reduction.filter(|_| !Count::product(reduced).is(1));
        let parts = if reduction.is_some() { vec![kept, reduced] } else { vec![&all[..]] };
        let mut body = Body::new(parts.iter().map(|part| Count::product(*part)).collect());
        let variables = Index::variables(&body.extents);
        let at: Vec<Index> = variables
            .iter()
            .zip(parts)
            .flat_map(|(variable, part)| variable.coordinates(part, sizes))
            .collect();
        let (buffer, address) = (write.target.buffer, self.address(&mut body, &write.target, &at));
        let (mut value, dtype) =
            (self.term(&mut body, &write.value, &at), self.context.buffers[buffer].dtype);
        if let Some((op, _)) = reduction {
            value = body.add(Term::Reduce(op, value), body.dtype(value));
        }
        let value =
            body.add(if dtype.is_narrow_float() { Term::Narrow(value) } else { Term::Convert(value) }, dtype);
        let level = if reduction.is_some() { Level::Row } else { Level::Lane };
        body.stores.push(Store { buffer, address, value, level, combine: write.combine });
        body.origins.insert(self.statement);
        body.prune(|_| true);
        body
    }

    fn address(&self, body: &mut Body, place: &Place, at: &[Index]) -> Index {
        let count = |expr| self.context.sizes.count(expr);
        let mut terms = Vec::from_iter(at.iter().cloned().zip(place.strides.iter().map(count)));
        for pick in &place.picks {
            let (index, bound, statement) =
                (self.term(body, &pick.index, at), count(&pick.bound), self.statement);
            let checked = Term::Checked { index, bound: bound.clone(), wraps: pick.wraps, statement };
            // Even a dimension of one element keeps its digit, and so its check.
            let extent = if bound.is(1) { 2.into() } else { bound };
            terms
                .push((Index::of(Source::Term(body.add(checked, DType::I64)), &extent), count(&pick.stride)));
        }
        Index::sum(terms, count(&place.offset))
    }

    fn term(&self, body: &mut Body, element: &Element, at: &[Index]) -> usize {
        let Context { graph, sizes, buffers, .. } = &*self.context;
        let (term, dtype) = match element {
            Element::Load(place) => {
                let address = self.address(body, place, at);
                if let Some(formula) = &self.formulas[place.buffer] {
                    return body.inline(formula, address, sizes);
                }
                (Term::Load(place.buffer, address), buffers[place.buffer].dtype)
            }
            Element::Number(number, dtype) => (Term::Number(number.clone()), *dtype),
            Element::Position(strides) => {
                let terms = at.iter().cloned().zip(strides.iter().map(|stride| sizes.count(stride)));
                (Term::Position(Index::sum(terms, 0.into())), DType::I64)
            }
            Element::Apply(formula, operands) => {
                let operands = operands.iter().map(|operand| self.term(body, operand, at)).collect();
                (Term::Apply(*formula, operands), graph.formulas[*formula].dtype)
            }
            Element::Convert(operand, dtype) => (Term::Convert(self.term(body, operand, at)), *dtype),
        };
        body.add(term, dtype)
    }

    fn is_worth_inlining(&self, body: &Body) -> bool {
        let (context, buffer) = (&*self.context, body.stores[0].buffer);
        let Usage { loads, writes, .. } = self.usage[buffer];
        let can = fills_buffer(context, body)
            && !context.buffers[buffer].is_kept
            && writes == 1
            && loads.is_finite()
            && body.terms.len() <= MOST_TERMS / 4
            && body.loads().all(|(read, _)| self.usage[read].last_write <= self.statement);
        let (lanes, machine) = (context.lanes(body), &context.machine);
        if !can || loads <= 1.1 * lanes {
            return can;
        }
        let bytes: f64 = body.loads().map(|load| context.bytes(body, load)).sum();
        let each = (context.operations(body) / lanes - FREE_OPERATIONS).max(0.0) * machine.operation
            + (bytes / lanes - 1.1 * context.element_bytes(buffer)).max(0.0) * machine.byte;
        body.loads().count() <= MOST_REPEATED_LOADS && (loads - lanes) * each <= SPARE_LAUNCH * machine.launch
    }

    /// Cuts a long reduction across the rows of memory in two. The first half walks its operand as that lies,
    /// so it can join whatever makes or reads it.
    fn in_bands(&mut self, body: Body) -> Vec<Body> {
        let context = &mut *self.context;
        let reduction = body.terms.iter().find_map(|term| match term {
            &(Term::Reduce(op, value), dtype) => Some((op, value, dtype)),
            _ => None,
        });
        let Some((op, value, dtype)) = reduction else { return vec![body] };
        let (sizes, columns, rows) = (&context.sizes, &body.extents[ROW], &body.extents[COLUMN]);
        let bands = sizes.parts(rows, &context.band(rows).into());
        if !body.runs_down(sizes)
            || sizes.example(rows) < LEAST_BANDED_ROWS
            || sizes.example(columns) > COLUMNS_PER_PROCESSOR * context.machine.processors as i64
        {
            return vec![body];
        }
        let elements = bands.times(columns);
        let (is_given, is_kept, is_pieced) = Default::default();
        let buffer = context.buffers.push(Memory {
            dtype,
            elements,
            alignment: ALIGNMENT,
            is_given,
            is_kept,
            is_pieced,
        });

        let mut first = body.clone();
        let address = Index::of(Source::Variable(ROW), columns);
        first.stores = vec![Store { buffer, address, value, level: Level::Band(op), combine: None }];
        first.prune(|_| true);
        let extents = vec![rows.clone(), columns.clone()];
        let flipped = Vec::from_iter(Index::variables(&extents).into_iter().rev());
        let first = first.over(extents, &flipped, sizes);

        let mut second = Body::new(vec![columns.clone(), bands.clone()]);
        let flipped = Vec::from_iter(Index::variables(&second.extents).into_iter().rev());
        let partial = second.add(Term::Load(buffer, Index::flat(&flipped, &[bands, columns.clone()])), dtype);
        let total = second.add(Term::Reduce(op, partial), dtype);
        let store = &body.stores[0];
        let value = second.add(Term::Narrow(total), body.dtype(store.value));
        second.stores.push(Store { value, ..store.clone() });
        second.origins.insert(self.statement);
        vec![first, second]
    }
}
