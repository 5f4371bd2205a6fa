//! File tests of splitting: `tests/split/*.ir`. `//! split PARTS` gives the plan's workspace and launches, which
//! must leave in memory what the kernel does.

mod runner;

use ferrion_ir::testing::Buffers;
use ferrion_ir::{Kernel, interpret};
use ferrion_opt::passes::simplify;
use ferrion_opt::{Plan, Schedule, Stages};
use runner::{Suite, specialised};

fn split(parts: u32, kernel: &Kernel, scalars: &[u64]) -> String {
    let schedule = Schedule { block_sizes: [(0, 4)].into(), loop_parts: Some(parts), ..Schedule::default() };
    let Plan { launches, workspace } = Plan::of(kernel, &schedule, &mut Stages::default()).unwrap();
    let launches = Vec::from_iter(launches.iter().map(|(kernel, _)| simplify(&specialised(kernel))));
    let run = |launches: &[Kernel], scalars: &[u64]| {
        let mut buffers = Buffers::random(&launches[0], scalars, 1);
        launches.iter().for_each(|it| interpret(it, &buffers.memory(), scalars, &mut Vec::new()).unwrap());
        Vec::from_iter(kernel.tensors.keys().map(|tensor| buffers.get(tensor)))
    };
    let with_programs = [scalars, &[workspace.programs(scalars)]].concat();
    assert_eq!(run(&launches, &with_programs), run(&[specialised(kernel)], scalars));
    let texts = launches.iter().map(|launch| format!("\n{}", launch.to_string().trim_end()));
    format!("workspace: {} bytes{}", workspace.bytes(scalars), texts.collect::<String>())
}

#[test]
fn each_file_has_its_commands_output() {
    let suite = Suite {
        folder: concat!(env!("CARGO_MANIFEST_DIR"), "/tests/split"),
        pass: |_, _, _| None,
        command: |name, parts, kernel, scalars| {
            (name == "split").then(|| split(parts.parse().unwrap(), kernel, scalars))
        },
    };
    suite.check();
}
