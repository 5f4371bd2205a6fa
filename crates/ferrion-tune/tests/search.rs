//! The search, over a space of integers whose times are a formula.

use ferrion_tune::{Effort, Job, Limits, Progress, Space, Traits, search};
use std::time::{Duration, Instant};

#[derive(Default)]
struct Line {
    fastest: i64,
    refused: Vec<i64>,
    wrong: Vec<i64>,
    spilling: Vec<i64>,
    stuck: Vec<i64>,
    interrupt_at: Option<Instant>,
    checked: Vec<i64>,
}

impl Space for Line {
    type Point = i64;
    type Built = i64;
    type Error = String;

    fn is_fatal(error: &String) -> bool {
        error == "interrupted"
    }

    fn job(&mut self, &point: &i64) -> Result<Job<Result<i64, String>>, String> {
        let (refused, stuck) = (self.refused.contains(&point), self.stuck.contains(&point));
        Ok(Box::new(move || {
            std::thread::sleep(Duration::from_millis(if stuck { 1500 } else { 0 }));
            if refused { Err(format!("{point} does not fit")) } else { Ok(point) }
        }))
    }

    fn traits(&self, built: &i64) -> Traits {
        Traits { identity: (built % 1000) as u128, doubtful: self.spilling.contains(built) }
    }

    fn check(&mut self, built: &i64) -> Result<(), String> {
        self.checked.push(*built);
        if self.wrong.contains(built) { Err("wrong result".into()) } else { Ok(()) }
    }

    fn time(&mut self, built: &[&i64], rounds: usize) -> Result<Vec<Vec<f64>>, String> {
        let seconds = |point: i64| 1e-4 * (1.0 + 0.05 * (point - self.fastest).abs() as f64);
        Ok(built.iter().map(|&&point| vec![seconds(point); rounds]).collect())
    }

    fn neighbours(&mut self, point: &i64) -> Result<Vec<i64>, String> {
        Ok(vec![point - 1, point + 1])
    }

    fn report(&mut self, _progress: Progress) -> Result<(), String> {
        let interrupted = self.interrupt_at.is_some_and(|moment| Instant::now() > moment);
        if interrupted { Err("interrupted".into()) } else { Ok(()) }
    }
}

fn winner(line: &mut Line, candidates: &[i64], limits: &Limits) -> Result<i64, String> {
    search(line, candidates.to_vec(), limits).map(|findings| findings.point)
}

fn in_order(effort: Effort) -> Limits {
    Limits { jobs: 1, ..effort.limits() }
}

#[test]
fn more_effort_climbs_further() {
    for overlap in [false, true] {
        let found = [Effort::Quick, Effort::Default, Effort::Full].map(|effort| {
            let limits = Limits { overlap, ..effort.limits() };
            winner(&mut Line { fastest: 25, ..Line::default() }, &[10, 20, 40], &limits)
        });
        assert_eq!(found, [Ok(20), Ok(22), Ok(25)]);
    }
}

#[test]
fn points_that_fail_are_dropped() {
    let mut line = Line { fastest: 5, refused: vec![5], wrong: vec![6], ..Line::default() };
    assert_eq!(winner(&mut line, &[5, 6, 9, 7], &in_order(Effort::Quick)), Ok(7));
}

#[test]
fn the_first_failure_is_reported_when_nothing_runs() {
    let mut line = Line { refused: vec![1, 2], ..Line::default() };
    assert_eq!(winner(&mut line, &[1, 2], &in_order(Effort::Quick)), Err("1 does not fit".into()));
}

#[test]
fn later_candidates_are_reached_when_the_first_all_fail() {
    let mut line = Line { refused: (0..19).collect(), ..Line::default() };
    assert_eq!(winner(&mut line, &Vec::from_iter(0..20), &in_order(Effort::Quick)), Ok(19));
}

#[test]
fn duplicates_never_run_and_spills_run_only_as_a_last_resort() {
    let mut line = Line { spilling: vec![3], ..Line::default() };
    winner(&mut line, &[8, 7, 1008, 3], &in_order(Effort::Quick)).unwrap();
    assert_eq!(line.checked, [8, 7]);
    let mut line = Line { spilling: vec![3], wrong: vec![8, 7], ..Line::default() };
    assert_eq!(winner(&mut line, &[8, 7, 3], &in_order(Effort::Quick)), Ok(3));
}

#[test]
fn a_slow_compiler_is_left_behind_at_the_budget() {
    for overlap in [false, true] {
        let limits = Limits { budget: Duration::from_millis(100), overlap, ..in_order(Effort::Quick) };
        let mut line = Line { fastest: 2, stuck: vec![2], ..Line::default() };
        assert_eq!(winner(&mut line, &[1, 2], &limits), Ok(1));
    }
}

#[test]
fn an_interrupt_does_not_wait_for_the_compiler() {
    let mut line = Line {
        stuck: vec![1],
        interrupt_at: Some(Instant::now() + Duration::from_millis(20)),
        ..Line::default()
    };
    assert_eq!(winner(&mut line, &[1], &in_order(Effort::Quick)), Err("interrupted".into()));
    assert!(line.checked.is_empty());
}
