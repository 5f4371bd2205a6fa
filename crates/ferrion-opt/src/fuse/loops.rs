//! Writes the kernel of a group that has only formulas.
//!
//! | The body | Its rows | Its columns |
//! |---|---|---|
//! | is elementwise | are tiled by the grid | |
//! | reduces short rows, or goes over a row again | the same | are held whole |
//! | only reduces | the same | are an inner loop, which the back end may split |
//! | joins bands | are a loop over one band | are tiled by the grid, or held whole if rows are reduced too |

use super::Context;
use super::body::{Body, COLUMN, Level, ROW, Term};
use super::cost::SHORT_ROW;
use super::count::Count;
use super::emit::{Arguments, Emitted, Lanes, Site, identity};
use super::index::{Index, Source};
use crate::passes::Rewriter;
use ferrion_ir::{Axis, BinaryOp, CompareOp, GridDim, Kernel, Op, Size, Step, SymbolDef, Type, Value};

const LARGEST_TILE: u64 = 1 << 20;
/// A row that is only reduced is held whole up to this length, if it lies along memory and if it does not.
const LONGEST_HELD: [i64; 2] = [1 << 14, 32];
/// The least capacity for a row whose length changes, so that few kernels serve all lengths.
const LEAST_CAPACITY: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
enum Walk {
    Grid,
    Whole,
    Loop,
}

/// One dimension of the kernel's blocks, and one variable of the body once that is cut up.
struct Dim {
    extent: Count,
    walk: Walk,
    is_column: bool,
    place: usize,
}

struct Writer<'a> {
    arguments: Arguments<'a>,
    body: &'a Body,
    dims: Vec<Dim>,
    /// The first row of the program's band, and the rows of a band.
    band: Option<(Value, i64)>,
}

/// The extents into which `variable` is cut, from the slowest. Each large access gets a dimension along which
/// it is contiguous. Any other digit is computed by division, once for each run.
fn cuts(context: &Context<'_>, body: &Body, variable: usize) -> Vec<Count> {
    let (sizes, extent) = (&context.sizes, &body.extents[variable]);
    let positions =
        body.terms.iter().filter_map(|term| if let Term::Position(it) = &term.0 { Some(it) } else { None });
    let all = body.accesses().map(|access| access.1).chain(positions).flat_map(Index::digits);
    let is_large = |address: &&Index| 4.0 * sizes.about(&address.distinct()) >= context.lanes(body);
    let inner = body.accesses().map(|access| access.1).filter(is_large).filter_map(Index::inner);
    let ends = |digits: Vec<&super::index::Digit>| {
        let own = digits.into_iter().filter(|digit| digit.variable() == Some(variable));
        let ends = own.flat_map(|digit| [digit.unit.clone(), digit.unit.times(&digit.extent)]);
        Vec::from_iter(ends.filter(|end| !end.is(1) && end != extent && extent.over(end).is_some()))
    };
    let mut wanted = ends(inner.collect());
    wanted.extend(ends(all.collect()).into_iter().min_by_key(|end| sizes.example(end)));
    wanted.sort_by_key(|end| sizes.example(end));
    let (mut unit, mut extents) = (Count::from(1), Vec::new());
    for end in wanted.iter().chain([extent]) {
        if let Some(part) = end.over(&unit).filter(|part| !part.is(1)) {
            extents.insert(0, part);
            unit = end.clone();
        }
    }
    extents
}

/// The body over the kernel's dimensions, and those.
fn layout(context: &Context<'_>, body: &Body) -> (Body, Vec<Dim>) {
    let (sizes, has_columns) = (&context.sizes, body.extents.len() > COLUMN);
    let [mut rows, mut columns] =
        [ROW, COLUMN].map(|it| if it < body.extents.len() { cuts(context, body, it) } else { Vec::new() });
    let runs_down = has_columns && body.runs_down(sizes);
    let length = if has_columns { sizes.example(&body.extents[COLUMN]) } else { 1 };
    let is_short = length <= LONGEST_HELD[usize::from(runs_down)]
        && columns.iter().all(|it| it.constant().is_some())
        && (columns.len() == 1 || length <= SHORT_ROW);
    let walks = match (body.has_bands(), body.works_per_row()) {
        (true, true) => [Walk::Loop, Walk::Whole],
        (true, false) => [Walk::Loop, Walk::Grid],
        (false, false) => [Walk::Grid, Walk::Grid],
        (false, true) => {
            [Walk::Grid, if is_short || body.revisits_rows() { Walk::Whole } else { Walk::Loop }]
        }
    };
    if walks[ROW] == Walk::Loop {
        rows = vec![body.extents[ROW].clone()];
    }
    if walks[COLUMN] == Walk::Whole && length > SHORT_ROW {
        columns = vec![body.extents[COLUMN].clone()];
    }
    let extents = [&rows[..], &columns].concat();
    let own = Index::variables(&extents);
    let variables = [Index::flat(&own[..rows.len()], &rows), Index::flat(&own[rows.len()..], &columns)];
    // Blocks have their dimensions in the order of memory.
    let mut order = Vec::from_iter(0..extents.len());
    if runs_down && walks[ROW] == Walk::Grid && !rows.is_empty() {
        order[rows.len() - 1..].rotate_left(1);
    }
    let dim = |(at, extent): (usize, &Count)| {
        let (is_column, place) = (at >= rows.len(), order.iter().position(|&it| it == at).unwrap_or(at));
        Dim { extent: extent.clone(), walk: walks[usize::from(is_column)], is_column, place }
    };
    let dims = extents.iter().enumerate().map(dim).collect();
    (body.over(extents, &variables, sizes), dims)
}

pub fn emit(context: &Context<'_>, whole: &Body) -> Emitted {
    let ((mut body, dims), empty) = (layout(context, whole), Kernel::new(""));
    let (sizes, mut rw) = (&context.sizes, Rewriter::new(&empty));
    let band = whole.has_bands().then(|| context.band(&whole.extents[ROW]));
    let bands = band.map(|rows| sizes.parts(&whole.extents[ROW], &rows.into()));
    let arguments = Arguments::new(context, [&body].into_iter());
    if let Some(bands) = &bands {
        let own = (Index::of(Source::Variable(dims.len()), bands), whole.extents[COLUMN].clone());
        for store in body.stores.iter_mut().filter(|store| matches!(store.level, Level::Band(_))) {
            store.address = Index::sum([own.clone(), (store.address.clone(), 1.into())], 0.into());
        }
    }
    let mut writer = Writer { arguments, body: &body, dims, band: None };
    let mut axes = vec![Axis::UNIT; writer.dims.len()];
    for at in 0..axes.len() {
        axes[writer.dims[at].place] = writer.axis(&mut rw.new, at, band);
    }
    let mut site = Site::new(&body, axes);
    site.columns = writer.places(|dim| dim.is_column);
    if let Some((rows, bands)) = band.zip(bands) {
        let number = writer.program(&mut rw, &bands, Step::Index(Size::Const(1)));
        site.variables.push(Some(Lanes { value: number, dims: Vec::new() }));
        let length = rw.int_like(rows.into(), number);
        writer.band = Some((rw.binary(BinaryOp::Mul, number, length), rows));
    }
    writer.write(&mut rw, site);
    if rw.new.grid.is_empty() {
        writer.program(&mut rw, &1.into(), Step::Index(Size::Const(1)));
    }
    writer.arguments.finish(rw.new)
}

impl Writer<'_> {
    fn places(&self, wanted: impl Fn(&Dim) -> bool) -> Vec<usize> {
        let mut places = Vec::from_iter(self.dims.iter().filter(|dim| wanted(dim)).map(|dim| dim.place));
        places.sort_unstable();
        places
    }

    fn axis(&mut self, kernel: &mut Kernel, at: usize, band: Option<i64>) -> Axis {
        let (Dim { extent, walk, .. }, sizes) = (&self.dims[at], &self.arguments.context.sizes);
        let (site, example) = (kernel.symbols.len() as u32, sizes.example(extent) as u64);
        let symbol = match (walk, self.arguments.size(kernel, extent), band) {
            (Walk::Whole, Size::Const(length), _) => return Axis::Fixed(length as u64),
            (Walk::Whole, Size::Param(length), _) => {
                let capacity = example.next_power_of_two().max(LEAST_CAPACITY);
                sizes.at_most(extent, &(capacity as i64).into());
                SymbolDef::Covering { length, capacity }
            }
            (Walk::Loop, _, Some(rows)) => {
                SymbolDef::Tuned { site, min: 1, max: rows as u64, extent: Some(rows as u64) }
            }
            _ => SymbolDef::Tuned { site, min: 1, max: LARGEST_TILE, extent: Some(example) },
        };
        Axis::Symbol(kernel.symbols.push(symbol))
    }

    /// Adds a dimension to the grid, and gives the program's position along it.
    fn program(&mut self, rw: &mut Rewriter<'_>, extent: &Count, step: Step) -> Value {
        let end = self.arguments.size(&mut rw.new, extent);
        rw.new.grid.push(GridDim { begin: Size::Const(0), end, step });
        rw.emit(Op::ProgramId(rw.new.grid.len() - 1), Type::scalar(self.arguments.index_dtype))
    }

    /// Binds a variable to the lanes from `start`.
    fn enter(&mut self, rw: &mut Rewriter<'_>, site: &mut Site<'_>, at: usize, start: Option<Value>) {
        let (dims, axis) = (vec![self.dims[at].place], site.axes[self.dims[at].place]);
        let mut value = rw.emit(Op::Iota, Type::new(self.arguments.index_dtype, [axis]));
        if let Some(start) = start {
            let start = rw.splat(start, &[axis]);
            value = rw.binary(BinaryOp::Add, start, value);
        }
        if axis.fixed().is_none() {
            let end = self.arguments.count(rw, &self.dims[at].extent, &[axis]);
            site.bounds.push(Lanes { value: rw.compare(CompareOp::Lt, value, end), dims: dims.clone() });
        }
        site.variables[at] = Some(Lanes { value, dims });
    }

    fn length(&self, rw: &mut Rewriter<'_>, axis: Axis) -> Value {
        rw.emit(Op::Length(axis), Type::scalar(self.arguments.index_dtype))
    }

    fn write(&mut self, rw: &mut Rewriter<'_>, mut site: Site<'_>) {
        for at in 0..self.dims.len() {
            let (extent, axis) = (self.dims[at].extent.clone(), site.axes[self.dims[at].place]);
            match self.dims[at].walk {
                Walk::Grid => {
                    let (program, length) =
                        (self.program(rw, &extent, Step::Tile(axis)), self.length(rw, axis));
                    let start = rw.binary(BinaryOp::Mul, program, length);
                    self.enter(rw, &mut site, at, Some(start));
                }
                Walk::Whole => self.enter(rw, &mut site, at, None),
                Walk::Loop => {}
            }
        }
        let looped = Vec::from_iter((0..self.dims.len()).filter(|&at| self.dims[at].walk == Walk::Loop));
        if looped.is_empty() {
            return self.stores(rw, &mut site, &[Level::Lane, Level::Row]);
        }
        let (body, outer) = (self.body, self.places(|dim| dim.walk != Walk::Loop));
        let first_column = self.dims.iter().filter(|dim| !dim.is_column).count();
        for (term, reach) in body.reaches(first_column).into_iter().enumerate() {
            if !reach.needs_reduction && !looped.iter().any(|&at| reach.has(at)) {
                site.term(rw, &mut self.arguments, term);
            }
        }
        // What the loop joins: each with its term, or its store.
        let bands = body.stores.iter().enumerate().filter_map(|(at, store)| match store.level {
            Level::Band(op) => Some((at, op, store.value)),
            _ => None,
        });
        let reductions = body.terms.iter().enumerate().filter_map(|(at, term)| match term.0 {
            Term::Reduce(op, value) => Some((at, op, value)),
            _ => None,
        });
        let carried: Vec<_> = if self.band.is_some() { bands.collect() } else { reductions.collect() };
        let start = |&(_, op, value): &(usize, _, _)| {
            identity(rw, op, &Type::new(body.dtype(value), site.axes_at(&outer)))
        };
        let starts = carried.iter().map(start).collect();
        for (&(at, ..), value) in carried.iter().zip(self.nest(rw, &site, &looped, &carried, starts)) {
            let total = Lanes { value, dims: outer.clone() };
            match self.band {
                Some(_) => site.store(rw, &mut self.arguments, &body.stores[at], &total, &outer),
                None => site.values[at] = Some(total),
            }
        }
        if self.band.is_none() {
            self.stores(rw, &mut site, &[Level::Row]);
        }
    }

    fn stores(&mut self, rw: &mut Rewriter<'_>, site: &mut Site<'_>, levels: &[Level]) {
        let (all, rows) = (self.places(|_| true), self.places(|dim| !dim.is_column));
        site.stores(rw, &mut self.arguments, |store| {
            levels
                .contains(&store.level)
                .then(|| if store.level == Level::Row { rows.clone() } else { all.clone() })
        });
    }

    /// Writes a loop for each of `looped`, and gives the last of the carried values.
    fn nest(
        &mut self,
        rw: &mut Rewriter<'_>,
        site: &Site<'_>,
        looped: &[usize],
        carried: &[(usize, BinaryOp, usize)],
        inits: Vec<Value>,
    ) -> Vec<Value> {
        let mut site = site.clone();
        let Some((&at, inner)) = looped.split_first() else {
            let levels = [Level::Lane, Level::Row];
            self.stores(rw, &mut site, &levels[..1 + usize::from(self.band.is_some())]);
            let (along, outer) =
                (self.places(|it| it.walk == Walk::Loop), self.places(|it| it.walk != Walk::Loop));
            let next = |(&(_, op, term), total): (&(usize, _, _), Value)| {
                let lanes = site.term(rw, &mut self.arguments, term);
                let part = site.reduce(rw, op, &lanes, &along);
                let part = site.spread(rw, &part, &outer);
                rw.binary(op, total, part)
            };
            return carried.iter().zip(inits).map(next).collect();
        };
        let (step, extent) = (self.length(rw, site.axes[self.dims[at].place]), self.dims[at].extent.clone());
        let (begin, end) = match self.band {
            Some((first, rows)) => {
                let rows = rw.int_like(rows.into(), first);
                (first, rw.binary(BinaryOp::Add, first, rows))
            }
            None => (rw.int_like(0, step), self.arguments.count(rw, &extent, &[])),
        };
        let types = Vec::from_iter(inits.iter().map(|&init| rw.ty(init)));
        let body = rw.build_region([&[rw.ty(step)], &types[..]].concat(), |rw, params| {
            self.enter(rw, &mut site, at, Some(params[0]));
            self.nest(rw, &site, inner, carried, params[1..].to_vec())
        });
        rw.emit_all(Op::For { begin, end, step, inits, body }, types)
    }
}
