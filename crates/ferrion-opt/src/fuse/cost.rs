//! What fusion saves: a roofline, with the time of a launch. The back end's own model picks block sizes
//! afterwards.

use super::Context;
use super::body::{Body, COLUMN, Level, ROW, Term};
use super::count::Count;
use super::index::Index;
use ferrion_ir::program::Buffer;

/// A device, by its numbers.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// Seconds for a byte from memory.
    pub byte: f64,
    /// Seconds for an addition in one lane, with all processors at work.
    pub operation: f64,
    pub launch: f64,
    /// Multiprocessors, or threads.
    pub processors: u64,
    /// Whether products fetch operands by a path that no formula can stand in.
    pub streams_operands: bool,
    /// How much longer an epilogue's loads and its operations take, with few warps to hide their latency.
    pub epilogue_slowness: [f64; 2],
    /// The bytes above which a temporary is allocated by itself.
    pub largest_in_arena: i64,
}

impl Machine {
    /// The rates are an H100's. Only their ratios matter, which differ little between GPUs.
    pub fn gpu(multiprocessors: u64) -> Machine {
        let (byte, operation) = (1.0 / 2.8e12, 1.0 / 2.5e13);
        Machine {
            byte,
            operation,
            launch: 2.5e-6,
            processors: multiprocessors,
            streams_operands: true,
            epilogue_slowness: [2.0, 1.5],
            largest_in_arena: 1 << 20,
        }
    }

    /// The rates are those of a Zen 4 core, out of its outer caches.
    pub fn cpu(threads: u64) -> Machine {
        let (byte, operation) = (1.0 / (2e10 * threads as f64), 1.0 / (5e10 * threads as f64));
        Machine {
            byte,
            operation,
            launch: 2e-6,
            processors: threads,
            streams_operands: false,
            epilogue_slowness: [1.0, 1.0],
            largest_in_arena: i64::MAX,
        }
    }

    /// Seconds for a byte that was read before.
    pub(super) fn cached_byte(&self) -> f64 {
        self.byte / 2.0
    }
}

/// A row this short stays in registers, however it is cut up and whatever is carried beside it.
pub const SHORT_ROW: i64 = 1 << 13;
/// More accesses or terms would take too many registers and parameters.
const MOST_ACCESSES: usize = 24;
pub const MOST_TERMS: usize = 256;
/// Neighbouring lanes that a program needs, to use whole cache lines.
const LINE_LANES: f64 = 32.0;
/// One processor alone draws this many times its share of the memory bus.
const BURST: f64 = 3.0;
/// How much longer an access takes element by element.
const NARROW: f64 = 4.0;
const VECTOR_BYTES: u32 = 16;

impl Context<'_> {
    pub fn element_bytes(&self, buffer: Buffer) -> f64 {
        self.buffers[buffer].dtype.bytes().into()
    }

    pub fn lanes(&self, body: &Body) -> f64 {
        self.sizes.about(&Count::product(&body.extents))
    }

    /// Of all that an access names.
    pub fn bytes(&self, body: &Body, (buffer, address): (Buffer, &Index)) -> f64 {
        self.sizes.about(&address.distinct()).min(self.lanes(body)) * self.element_bytes(buffer)
    }

    /// In all lanes together. A term is computed once along the variables that it does not change with.
    pub fn operations(&self, body: &Body) -> f64 {
        let terms = body.terms.iter().zip(body.reaches(COLUMN)).map(|((term, _), reach)| {
            let extents = (0..body.extents.len()).filter(|&variable| reach.has(variable));
            let lanes: f64 = extents.map(|variable| self.sizes.about(&body.extents[variable])).product();
            match term {
                Term::Apply(formula, _) => self.graph.formulas[*formula].operations * lanes,
                Term::Reduce(..) => self.lanes(body),
                Term::Load(..) | Term::Number(_) | Term::Stored => 0.0,
                _ => lanes,
            }
        });
        terms.sum()
    }

    pub fn is_too_large(body: &Body) -> bool {
        body.accesses().count() > MOST_ACCESSES || body.terms.len() > MOST_TERMS
    }

    /// Of a launch for `body`. It is infinite for one that should not be compiled.
    pub fn seconds(&self, body: &Body) -> f64 {
        let Machine { byte, operation, launch, processors, .. } = self.machine;
        let bytes: f64 = body.accesses().map(|access| self.bytes(body, access)).sum();
        let work = (bytes * byte).max(self.operations(body) * operation);
        if Context::is_too_large(body) {
            return f64::INFINITY;
        }
        if !body.works_per_row() {
            return launch + work;
        }
        let (revisits, is_long) =
            (body.revisits_rows(), self.sizes.example(&body.extents[COLUMN]) > SHORT_ROW);
        let is_cut = |address: &Index| {
            address.inner().is_some_and(|it| it.variable() == Some(COLUMN) && it.whole_variable().is_none())
        };
        if is_long && (body.has_bands() || revisits && body.accesses().any(|access| is_cut(access.1))) {
            return f64::INFINITY;
        }
        // A loop that only reduces can be split over the device. Any other needs enough rows.
        let can_split = !revisits && body.stores.iter().all(|store| store.level == Level::Row);
        let rows = self.sizes.about(&body.extents[ROW]);
        let programs = if body.runs_down(&self.sizes) { (rows / LINE_LANES).ceil() } else { rows };
        launch + work * if can_split { 1.0 } else { (processors as f64 / (programs * BURST)).max(1.0) }
    }

    /// The factor by which an access of a prologue or an epilogue is slower than one of whole vectors.
    pub fn slowness(&self, (buffer, address): (Buffer, &Index)) -> f64 {
        let memory = &self.buffers[buffer];
        let elements = (VECTOR_BYTES / memory.dtype.bytes()).max(1);
        let is_aligned = |count: &Count| count.multiple(elements) == elements;
        let is_wide = address.inner().is_some_and(|digit| digit.whole_variable().is_some())
            && address.parts.iter().all(|(_, stride)| stride.is(1) || is_aligned(stride))
            && is_aligned(&address.offset);
        if is_wide { 1.0 } else { NARROW }
    }

    /// What an epilogue adds to its kernel, which hides none of it.
    pub fn epilogue_seconds(&self, body: &Body) -> f64 {
        if Context::is_too_large(body) {
            return f64::INFINITY;
        }
        let bytes = |access| self.bytes(body, access) * self.slowness(access);
        let (all, loaded): (f64, f64) = (body.accesses().map(bytes).sum(), body.loads().map(bytes).sum());
        let [loads, operations] = self.machine.epilogue_slowness;
        (all + loaded * (loads - 1.0)) * self.machine.byte
            + self.operations(body) * operations * self.machine.operation
    }

    /// How many rows have their columns joined in one program. There are about two bands for each processor.
    pub fn band(&self, rows: &Count) -> i64 {
        const LEAST_ROWS: u64 = 16;
        (self.sizes.example(rows) as u64 / (2 * self.machine.processors)).max(LEAST_ROWS).next_power_of_two()
            as i64
    }
}
