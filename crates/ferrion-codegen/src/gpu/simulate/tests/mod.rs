//! Small thread programs that are right, and then the same programs with one flaw each.

mod hopper;
mod ranks;

use super::simulate;
use crate::gpu::Compiled;
use crate::gpu::thread::{Expr, Mma, Node, Program, Shuffle, Space, Special, Stmt, Var, VarData};
use ferrion_ir::testing::Buffers;
use ferrion_ir::{
    AtomicOp, DType, EntityRef, ErrorKind, GridDim, Kernel, Location, MemoryOrder, Result, Size, Step,
    Tensor, TensorParam,
};

struct Rig {
    compiled: Compiled,
    /// The one step that is done wrongly.
    flaw: &'static str,
}

fn thread() -> Expr {
    Special::ThreadId.into()
}

fn shared(offset: Expr) -> Expr {
    Expr::from(Special::SharedBase) + offset
}

fn global(tensor: usize, offset: Expr) -> Expr {
    Expr::new(DType::U64, Node::Address(Tensor::new(tensor))) + offset.cast(DType::U64)
}

fn load(space: Space, address: Expr) -> Expr {
    Expr::new(DType::F32, Node::Load { space, address, predicate: None })
}

fn store(space: Space, address: Expr, value: Expr) -> Stmt {
    Stmt::Store { space, address, predicate: None, values: vec![value] }
}

fn when(condition: Expr, then: Vec<Stmt>) -> Stmt {
    Stmt::If { condition, then, otherwise: Vec::new() }
}

fn barrier(id: u32, threads: u32) -> Stmt {
    Stmt::Barrier { id: Expr::int(id), threads }
}

impl Rig {
    /// Each tensor is a dtype and a length.
    fn new(
        flaw: &'static str,
        threads: u32,
        blocks: i64,
        shared_bytes: u32,
        tensors: &[(DType, i64)],
    ) -> Self {
        let tensor = |&(dtype, length): &(DType, i64)| TensorParam {
            name: "x".into(),
            dtype,
            sizes: vec![Size::Const(length)],
            strides: vec![Size::Const(1)],
            alignment: 16,
            wide: false,
            alias_set: 0,
        };
        let Kernel { name, scalars, locations, .. } = Kernel::new("test");
        let (tensors, vars) = (tensors.iter().map(tensor).collect(), Default::default());
        let program = Program {
            name,
            tensors,
            scalars,
            locations,
            vars,
            body: Vec::new(),
            min_blocks: 1,
            system_scope: false,
            failures: Vec::new(),
            defers_failure: false,
        };
        let compiled = Compiled {
            remarks: Vec::new(),
            blocks_per_program: 1,
            source: String::new(),
            entry: String::new(),
            options: Vec::new(),
            threads,
            shared_bytes,
            tensor_maps: Vec::new(),
            grid: vec![GridDim {
                begin: Size::Const(0),
                end: Size::Const(blocks),
                step: Step::Index(Size::Const(1)),
            }],
            cluster: 1,
            resident_blocks: None,
            calls_network: false,
            program,
        };
        Rig { compiled, flaw }
    }

    fn var(&mut self, dtype: DType, length: Option<u32>) -> Var {
        self.compiled.program.vars.push(VarData { name: "r".into(), dtype, length })
    }

    fn scalar(&mut self, dtype: DType) -> (Var, Expr) {
        let var = self.var(dtype, None);
        (var, Expr::new(dtype, Node::Var(var)))
    }

    fn element(&self, var: Var, index: Expr) -> Expr {
        Expr::new(self.compiled.program.vars[var].dtype, Node::Element(var, index))
    }

    fn line(&mut self, line: u32) -> Stmt {
        Stmt::Line(self.compiled.program.locations.push(Location { line, ..Location::default() }))
    }

    fn pick<T>(&self, flaw: &str, wrong: T, right: T) -> T {
        if self.flaw == flaw { wrong } else { right }
    }

    fn unless(&self, flaw: &str, stmt: Stmt) -> Stmt {
        self.pick(flaw, Stmt::Comment(flaw.into()), stmt)
    }

    /// Gives every tensor's elements afterwards.
    fn run(mut self, body: Vec<Stmt>) -> Result<Vec<Vec<f64>>> {
        self.compiled.program.body = body;
        let kernel = Kernel { tensors: self.compiled.program.tensors.clone(), ..Kernel::new("test") };
        let mut buffers = Buffers::random(&kernel, &[], 3);
        simulate(&self.compiled, &buffers.memory(), &[], &mut Vec::new())?;
        Ok(kernel.tensors.keys().map(|tensor| buffers.get(tensor)).collect())
    }
}

/// Each case is a flaw and words that its report must have.
fn assert_reports(program: fn(&'static str) -> Result<Vec<Vec<f64>>>, cases: &[(&'static str, &[&str])]) {
    for (flaw, words) in cases {
        let Err(error) = program(flaw) else { panic!("`{flaw}` goes unreported") };
        assert_eq!(error.kind, ErrorKind::SimulationFault);
        assert!(words.iter().all(|word| error.cause.contains(word)), "`{flaw}` gives {error}");
        assert!(error.location.is_some(), "`{flaw}` has no line");
    }
}

/// Checks that `found` is `a @ b`, where the functions give the operands' elements.
fn assert_product(
    found: &[f64],
    [n, k]: [usize; 2],
    a: impl Fn(usize, usize) -> f64,
    b: impl Fn(usize, usize) -> f64,
) {
    let expected = (0..found.len()).map(|at| (0..k).map(|i| a(at / n, i) * b(i, at % n)).sum::<f64>());
    assert_eq!(found, Vec::from_iter(expected));
}

/// Twice: sums 64 numbers by shuffles and shared memory. Then reverses them through global memory.
fn sums(flaw: &'static str) -> Result<Vec<Vec<f64>>> {
    let mut rig = Rig::new(flaw, 64, 1, 12, &[(DType::F32, 64), (DType::F32, 64), (DType::F32, 1)]);
    let [(sum, value), (turn, _), (step, bit)] =
        [DType::F32, DType::I32, DType::I32].map(|dtype| rig.scalar(dtype));
    let set = |value| Stmt::Assign { var: sum, index: None, value };
    let input = global(0, thread() * 4 + rig.pick("far load", 4, rig.pick("odd load", 2, 0)));
    let fold = set(value.clone() + value.clone().shuffle(Shuffle::Butterfly, Expr::int(1) << bit));
    let slot = shared(thread() / 32 * rig.pick("far store", 12, 4));
    let partial = |offset: u32| load(Space::Shared, shared(Expr::int(offset)));
    let round = vec![
        rig.line(1),
        Stmt::Declare(sum),
        rig.unless("no load", set(load(Space::ReadOnly, input))),
        when(
            thread().below(rig.pick("half shuffle", 16, 64)),
            vec![Stmt::Unroll { counter: step, count: 5, body: vec![fold] }],
        ),
        when((thread() % 32).equals(0), vec![store(Space::Shared, slot, value.clone())]),
        rig.pick("warp barrier only", Stmt::WarpBarrier, barrier(0, rig.pick("too many threads", 96, 64))),
        rig.line(2),
        set(partial(0) + rig.pick("unwritten slot", partial(8), partial(4))),
        rig.unless("no barrier before reuse", barrier(0, 64)),
        store(
            Space::Global,
            global(rig.pick("input written", 0, 1), thread() * 4),
            value.clone() + thread().cast(DType::F32),
        ),
    ];
    let (address, order) = (global(2, Expr::int(0)), MemoryOrder::Relaxed);
    let one = value.like(1);
    let body = vec![
        Stmt::For { index: turn, begin: Expr::int(0), end: Expr::int(2), step: Expr::int(1), body: round },
        rig.line(3),
        rig.unless("no barrier after global store", barrier(1, 64)),
        Stmt::Let(sum, load(Space::Global, global(1, (thread() ^ 63) * 4))),
        when(thread().equals(5), vec![store(Space::Global, address.clone(), value.like(0))]),
        rig.unless("no barrier after global load", barrier(1, 64)),
        store(Space::Global, global(1, thread() * 4), value),
        Stmt::Atomic { op: AtomicOp::Add, order, address, value: one, expected: None, old: None },
    ];
    rig.run(body)
}

#[test]
fn shuffles_barriers_and_atomics_give_the_sums() {
    let tensors = sums("").unwrap();
    let total: f64 = tensors[0].iter().sum();
    assert_eq!(tensors[1], Vec::from_iter((0..64).rev().map(|lane| total + f64::from(lane))));
    assert_eq!(tensors[2], [64.0]);
}

#[test]
fn faults_of_plain_threads_are_reported() {
    assert_reports(
        sums,
        &[
            ("far load", &["out of bounds: thread 63 (line 1) reads 4 bytes at offset 256 of `x`"]),
            ("odd load", &["misaligned"]),
            ("far store", &["out of bounds", "shared memory"]),
            ("no load", &["unwritten register"]),
            ("unwritten slot", &["unwritten memory", "offset 8"]),
            ("half shuffle", &["only the lanes 0x0000ffff", "shuffle"]),
            ("warp barrier only", &["unwritten memory"]),
            ("no barrier before reuse", &["race", "(line 1) writes", "(line 2) reads"]),
            ("no barrier after global store", &["race", "`x`"]),
            ("no barrier after global load", &["race", "`x`"]),
            ("input written", &["read-only"]),
            ("too many threads", &["deadlock", "64 of 96 threads"]),
        ],
    );
}

/// A 16 x 16 product of `f16`, by `cp.async`, `ldmatrix` and two `mma`s. Both operands are row-major.
fn warp_product(flaw: &'static str) -> Result<Vec<Vec<f64>>> {
    let mut rig = Rig::new(flaw, 32, 1, 1024, &[(DType::F16, 256), (DType::F16, 256), (DType::F32, 256)]);
    let [a, b, acc] = [(DType::U32, 4), (DType::U32, 4), (DType::F32, 8)]
        .map(|(dtype, length)| rig.var(dtype, Some(length)));
    let (counter, i) = rig.scalar(DType::I32);
    let copy = |tensor: u32| {
        let (shared, global) = (shared(thread() * 16 + 512 * tensor), global(tensor as usize, thread() * 16));
        Stmt::AsyncCopy { shared, global, bytes: 16, predicate: None }
    };
    let fragment = |into, offset: u32| {
        let address = shared(thread() % 16 * 32 + thread() / 16 * 16 + offset);
        Stmt::LoadMatrix { address, transposed: into == b, into, first: Expr::int(0), count: 4 }
    };
    let mma = Mma {
        acc,
        first: i.clone() * 4,
        lhs: [0, 1, 2, 3].map(|at| rig.element(a, Expr::int(at))),
        rhs: [0, 1].map(|at| rig.element(b, i.clone() * rig.pick("far register", 3, 2) + at)),
        dtypes: [DType::F16; 2],
    };
    let (row, column) =
        (thread() / 4 + i.clone() / 2 % 2 * 8, i.clone() / 4 * 8 + thread() % 4 * 2 + i.clone() % 2);
    let unroll = |count, stmt| Stmt::Unroll { counter, count, body: vec![stmt] };
    let body = vec![
        rig.line(1),
        copy(0),
        Stmt::AsyncCommit,
        copy(1),
        rig.unless("no commit", Stmt::AsyncCommit),
        Stmt::AsyncWait { pending: rig.pick("short wait", 1, 0) },
        rig.unless("no barrier", Stmt::WarpBarrier),
        fragment(a, 0),
        fragment(b, 512),
        rig.pick("early refill", copy(0), Stmt::Fence),
        unroll(8, Stmt::Assign { var: acc, index: Some(i.clone()), value: Expr::int(0).cast(DType::F32) }),
        unroll(2, Stmt::Mma(Box::new(mma))),
        unroll(8, store(Space::Global, global(2, (row * 16 + column) * 4), rig.element(acc, i))),
    ];
    rig.run(body)
}

#[test]
fn ldmatrix_and_mma_give_the_product() {
    let tensors = warp_product("").unwrap();
    assert_product(&tensors[2], [16, 16], |m, k| tensors[0][16 * m + k], |k, n| tensors[1][16 * k + n]);
}

#[test]
fn faults_of_async_copies_are_reported() {
    assert_reports(
        warp_product,
        &[
            ("no commit", &["race", "after a cp.async"]),
            ("short wait", &["race", "after a cp.async"]),
            ("no barrier", &["race", "after a cp.async"]),
            ("early refill", &["race: a cp.async", "reads it"]),
            ("far register", &["has 4 registers"]),
        ],
    );
}
