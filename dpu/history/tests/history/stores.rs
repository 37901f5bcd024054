//! Which stores a history vouches for.

use kvdock_history::{Bequest, Doubt, History, MAX_MISSED, Stamp};

/// A node that has stamped its device `ssd` after three invalidations.
fn node() -> (History, Stamp) {
    let mut history = History::new(1);
    history.begin_run(10);
    history.journal.end = 3;
    history.note("ssd", 3);
    (history.clone(), history.stamp())
}

#[test]
fn an_absent_device_is_caught_up_after_any_number_of_starts() {
    let (mut history, stamp) = node();
    for run in 11..1000 {
        history.begin_run(run);
        history.journal.end += 100;
        history.journal.start = history.trim().1;
    }
    assert_eq!(history.judge_device("ssd", Some(stamp), 0), Ok(3));
}

#[test]
fn a_device_is_given_up_only_past_the_stated_bound() {
    let (mut history, stamp) = node();
    history.journal.end += MAX_MISSED;
    assert_eq!(history.trim(), (Vec::new(), 3));
    history.journal.end += 1;
    let lost;
    (lost, history.journal.start) = history.trim();
    assert_eq!(lost, ["ssd"]);
    assert_eq!(history.judge_device("ssd", Some(stamp), 0), Err(Doubt::TooFarBehind));
}

/// Directories are copied and started at random. A stamp is good for those that descend from it.
#[test]
fn a_stamp_is_vouched_for_exactly_where_it_lies_in_the_past() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut copies = vec![(History::new(1), Vec::new()), (History::new(2), Vec::new())];
        let mut stamps = Vec::new();
        for run in 1..30 {
            let (mut history, mut past) = copies[rng.usize(..copies.len())].clone();
            history.begin_run(run);
            for _ in 0..rng.usize(1..4) {
                past.push(history.stamp());
                stamps.push(history.stamp());
                copies.push((history.clone(), past.clone()));
                history.journal.end += rng.u64(1..3);
            }
        }
        for (history, past) in &mut copies {
            history.begin_run(99);
            for stamp in &stamps {
                let position = history.judge_device("ssd", Some(*stamp), 0).ok();
                assert_eq!(position, past.contains(stamp).then_some(stamp.position), "seed {seed}");
            }
        }
    }
}

#[test]
fn an_heir_takes_a_bucket_only_if_that_has_all_of_the_last_run_and_its_salts() {
    let (mut heir, last) = (History::new(2), node().1);
    heir.start_over(Some(last));
    heir.bequest = Some(Bequest { bucket: "s3".into(), salts: Some(7) });
    heir.begin_run(20);
    let judge =
        |stamp, is_complete, salts| heir.judge_bucket("s3", Some((stamp, is_complete, salts)));
    assert_eq!(judge(last, true, Some(7)), Ok(0));
    let behind = Stamp { position: last.position - 1, ..last };
    let doubts =
        [judge(last, false, Some(7)), judge(last, true, Some(8)), judge(behind, true, Some(7))];
    assert_eq!(doubts, [Err(Doubt::Unfinished); 3]);
    let others = Stamp { history: 3, run: 30, position: 0 };
    assert_eq!(node().0.judge_bucket("s3", Some((others, true, None))), Err(Doubt::Foreign));
}
