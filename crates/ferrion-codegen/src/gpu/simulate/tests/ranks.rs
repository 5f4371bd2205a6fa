//! One rank hands a row to another. These are the faults that only a compiler can make.

use super::super::{Mapping, Rank, Segment, simulate_as};
use super::*;
use crate::gpu::TensorMap;
use std::sync::{Arc, Mutex};

const DATA: usize = 0;
const FLAG: usize = 1;
const EVERYWHERE: usize = 2;
const OUT: usize = 3;

struct Journal(Arc<Mutex<Vec<u64>>>, usize);

impl Segment for Journal {
    fn lock(&mut self) -> std::io::Result<Vec<u64>> {
        Ok(self.0.lock().unwrap()[self.1..].to_vec())
    }

    fn append_and_unlock(&mut self, words: &[u64]) -> std::io::Result<()> {
        let mut all = self.0.lock().unwrap();
        all.extend(words);
        self.1 = all.len();
        Ok(())
    }

    fn contents(&mut self, _bytes: usize) -> std::io::Result<Vec<u8>> {
        unreachable!("no host writes")
    }
}

fn rig(flaw: &'static str) -> Rig {
    let tensors = [(DType::F32, 64), (DType::I32, 1), (DType::F32, 64), (DType::F32, 64)];
    let mut rig = Rig::new(flaw, 64, 1, 264, &tensors);
    rig.compiled.program.system_scope = true;
    rig
}

fn on_flag(op: AtomicOp, order: MemoryOrder, value: u32, old: Option<Var>) -> Stmt {
    Stmt::Atomic {
        op,
        order,
        address: global(FLAG, Expr::int(0)),
        value: Expr::int(value),
        expected: None,
        old,
    }
}

fn sender(flaw: &'static str) -> Compiled {
    let mut rig = rig(flaw);
    rig.compiled.program.system_scope = flaw != "release in the scope of one GPU";
    let signal = vec![
        rig.unless("no fence before", Stmt::Fence),
        on_flag(AtomicOp::Xor, MemoryOrder::Relaxed, 1, None),
    ];
    rig.compiled.program.body = vec![
        rig.line(1),
        store(Space::Global, global(DATA, thread() * 4), thread().cast(DType::F32)),
        rig.pick("warp barrier before", Stmt::WarpBarrier, barrier(0, 64)),
        when(thread().equals(0), signal),
    ];
    rig.compiled
}

/// Sums the row as a load, TMA and `multimem` find it.
fn receiver(flaw: &'static str) -> Compiled {
    let mut rig = rig(flaw);
    rig.compiled.program.system_scope = flaw != "acquire in the scope of one GPU";
    rig.compiled.tensor_maps.push(TensorMap {
        tensor: Tensor::new(DATA),
        element_bytes: 4,
        sum: None,
        sizes: vec![Size::Const(64)],
        strides: Vec::new(),
        box_sizes: vec![64],
        swizzle_bytes: 0,
    });
    let ((seen, _), full) = (rig.scalar(DType::I32), shared(Expr::int(256)));
    let acquire = vec![
        Stmt::MbarrierInit { address: full.clone(), count: 1 },
        Stmt::Declare(seen),
        on_flag(AtomicOp::Or, MemoryOrder::Relaxed, 0, Some(seen)),
        Stmt::GlobalProxyFence,
        rig.unless("no fence after", Stmt::Fence),
        rig.unless("proxy fence too early", Stmt::GlobalProxyFence),
        rig.unless("no alias fence", Stmt::AliasFence),
        Stmt::MbarrierArrive { address: full.clone(), bytes: 256, peer: None },
        Stmt::TensorLoad {
            map: 0,
            coordinates: vec![Expr::int(0)],
            shared: shared(Expr::int(0)),
            barrier: full.clone(),
            multicast: None,
        },
    ];
    let plain = load(rig.pick("read-only load", Space::ReadOnly, Space::Global), global(DATA, thread() * 4));
    let summed = load(Space::Multicast(DType::F32), global(EVERYWHERE, thread() * 4));
    rig.compiled.program.body = vec![
        rig.line(2),
        when(thread().equals(0), acquire),
        barrier(0, 64),
        Stmt::MbarrierWait { address: full, parity: Expr::int(0) },
        store(
            Space::Global,
            global(OUT, thread() * 4),
            plain + summed + load(Space::Shared, shared(thread() * 4)),
        ),
    ];
    rig.compiled
}

/// The sender has long ended when the receiver starts, so no value is ever wrong.
fn hand_over(flaw: &'static str) -> Result<Vec<Vec<f64>>> {
    let kernel = Kernel { tensors: sender(flaw).program.tensors, ..Kernel::new("test") };
    let (mut buffers, journals) =
        (Buffers::random(&kernel, &[], 3), [DATA, FLAG].map(|it| (it, Arc::default())));
    let memory = buffers.memory();
    let addresses = |tensor: usize| {
        let span = memory.span(Tensor::new(tensor));
        span.address()..span.address() + span.bytes()
    };
    for (number, compiled) in [sender(flaw), receiver(flaw)].iter().enumerate() {
        let mut rank = Rank::default();
        rank.number = number as u64;
        for (tensor, journal) in &journals {
            let segment = Box::new(Journal(Arc::clone(journal), 0));
            rank.map(addresses(*tensor), Mapping::Part { segment, owner: 1, own_bytes: 0 });
        }
        rank.map(addresses(EVERYWHERE), Mapping::Multicast(vec![addresses(DATA).start; 2]));
        simulate_as(Some((&mut rank, Vec::new())), compiled, &memory, &[], &mut Vec::new())?;
    }
    Ok(vec![buffers.get(Tensor::new(OUT))])
}

#[test]
fn fences_and_relaxed_atomics_hand_a_row_over() {
    assert_eq!(hand_over("").unwrap(), [Vec::from_iter((0..64).map(|at| f64::from(4 * at)))]);
}

#[test]
fn each_missing_order_is_reported() {
    const UNORDERED: &[&str] = &["rank 1 (line 2) reads", "rank 0 (line 1) writes", "no release and acquire"];
    assert_reports(
        hand_over,
        &[
            ("release in the scope of one GPU", UNORDERED),
            ("acquire in the scope of one GPU", UNORDERED),
            ("warp barrier before", &["byte 128 ", "no release and acquire"]),
            ("no fence before", UNORDERED),
            ("no fence after", UNORDERED),
            ("proxy fence too early", &["no fence for the asynchronous proxy"]),
            ("no alias fence", &["no fence for aliases"]),
            ("read-only load", &["as read-only"]),
        ],
    );
}
