//! Shares work among threads without estimating it.
//!
//! Each *owner* thread takes whole items (matrices), one after another, so that an item stays in
//! one core's cache. Threads with no item left become *helpers*: they take tasks from whichever
//! owner has some. So one large matrix, or the last of many, is split over all threads.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError, RwLock};

use super::threads::Threads;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Tasks are dealt in up to this many consecutive segments. A thread always starts in the same one,
/// so from one product to the next it meets the data that it wrote.
const MOST_SEGMENTS: usize = 16;
const FEWEST_PER_SEGMENT: usize = 12;

#[derive(Clone, Copy)]
struct Offer<'a> {
    task: Task<'a>,
    first: usize,
    count: usize,
    segments: usize,
}

impl Offer<'_> {
    fn segment_start(self, segment: usize) -> usize {
        self.first + (self.count - self.first) * segment / self.segments
    }
}

/// The next task of a segment, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Ticket(AtomicUsize);

/// Where one owner offers tasks.
#[derive(Default)]
struct Board {
    open: AtomicBool,
    tickets: [Ticket; MOST_SEGMENTS],
    /// Helpers hold the read lock while they work, so the owner's write lock waits for them.
    offer: RwLock<Option<Offer<'static>>>,
}

impl Board {
    fn take_tasks(&self, offer: Offer<'_>, home: usize) {
        for segment in (home..home + offer.segments).map(|turn| turn % offer.segments) {
            let tickets = std::iter::repeat_with(|| self.tickets[segment].0.fetch_add(1, Relaxed));
            let end = offer.segment_start(segment + 1);
            tickets.take_while(|&index| index < end).for_each(offer.task);
        }
        self.open.store(false, Relaxed);
    }

    fn replace_offer(&self, offer: Option<Offer<'static>>) {
        let mut waiting = Backoff::default();
        let mut slot = loop {
            match self.offer.try_write() {
                Ok(slot) => break slot,
                Err(_) => waiting.pause(),
            }
        };
        if let Some(offer) = offer {
            for (segment, ticket) in self.tickets[..offer.segments].iter().enumerate() {
                ticket.0.store(offer.segment_start(segment), Relaxed);
            }
        }
        *slot = offer;
    }
}

/// Waits are short, so sleeping would cost more than it saves. Yielding serves surplus threads.
#[derive(Default)]
struct Backoff(u32);

impl Backoff {
    fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        if self.0 < 128 { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
}

/// An owner's way to split its item.
#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    board: &'a Board,
    helpers: &'a AtomicUsize,
}

impl Team<'_> {
    /// The threads that could work on this item now.
    pub(crate) fn size(self) -> usize {
        1 + self.helpers.load(Relaxed)
    }

    /// Calls `task` once for each index below `count`, in any order and on any threads.
    pub(crate) fn for_each(self, count: usize, task: impl Fn(usize) + Sync) {
        for index in 0..count {
            if index + 1 < count && self.size() > 1 {
                return self.share(index, count, &task);
            }
            task(index);
        }
    }

    fn share(self, first: usize, count: usize, task: Task<'_>) {
        struct Withdraw<'a>(&'a Board);
        impl Drop for Withdraw<'_> {
            fn drop(&mut self) {
                self.0.open.store(false, Relaxed);
                self.0.replace_offer(None);
            }
        }

        let _withdraw = Withdraw(self.board);
        // SAFETY: helpers use the task only under the read lock, and `_withdraw` removes it under
        // the write lock before this function returns or unwinds.
        let task = unsafe { std::mem::transmute::<Task<'_>, Task<'static>>(task) };
        let segments = self.size().min(count / FEWEST_PER_SEGMENT).clamp(1, MOST_SEGMENTS);
        let offer = Offer { task, first, count, segments };
        self.board.replace_offer(Some(offer));
        self.board.open.store(true, Release);
        self.board.take_tasks(offer, 0);
    }
}

/// Calls `work(item, resource, team)` for each item below `items`, starting them in order. There
/// is one owner for each resource.
pub(crate) fn share_out<R: Send>(
    threads: &dyn Threads,
    resources: Vec<R>,
    items: usize,
    work: impl Fn(usize, &mut R, Team<'_>) + Sync,
) {
    let boards: Vec<Board> = resources.iter().map(|_| Board::default()).collect();
    let seats = Mutex::new(resources.into_iter().zip(&boards));
    let [next_item, finished, helpers] = [0; 3].map(AtomicUsize::new);
    let panic: Mutex<Option<Box<dyn Any + Send>>> = Mutex::new(None);
    let guarded = |body: &mut dyn FnMut()| {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(body)) {
            *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    };

    threads.run(&|| {
        let seat = seats.lock().unwrap_or_else(PoisonError::into_inner).next();
        if let Some((mut resource, board)) = seat {
            let tickets = std::iter::repeat_with(|| next_item.fetch_add(1, Relaxed));
            for item in tickets.take_while(|&item| item < items) {
                guarded(&mut || work(item, &mut resource, Team { board, helpers: &helpers }));
                finished.fetch_add(1, Release);
            }
        }
        // Helpers start at different boards, to spread over the owners.
        let start = helpers.fetch_add(1, Relaxed);
        let mut waiting = Backoff::default();
        while finished.load(Acquire) < items {
            let mut round = (0..boards.len()).map(|turn| &boards[(start + turn) % boards.len()]);
            if let Some(board) = round.find(|board| board.open.load(Acquire))
                && let Ok(offer) = board.offer.try_read()
                && let Some(offer) = *offer
            {
                guarded(&mut || board.take_tasks(offer, 1 + start));
                waiting = Backoff::default();
            } else {
                waiting.pause();
            }
        }
    });
    if let Some(payload) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Pool;

    #[test]
    fn every_task_has_run_once_when_its_phase_ends() {
        for (threads, owners) in [(1, 3), (2, 1), (9, 2), (9, 9)] {
            share_out(&Pool::new(threads), vec![(); owners], 7, |_, (), team| {
                let runs: Vec<AtomicUsize> = (0..50).map(|_| AtomicUsize::new(0)).collect();
                for phase in 1..=20 {
                    team.for_each(runs.len(), |task| {
                        std::thread::yield_now();
                        runs[task].fetch_add(1, Relaxed);
                    });
                    assert!(runs.iter().all(|count| count.load(Relaxed) == phase));
                }
            });
        }
    }

    #[test]
    #[should_panic(expected = "task 5")]
    fn a_panic_reaches_the_caller_instead_of_hanging_the_team() {
        share_out(&Pool::new(4), vec![()], 3, |_, (), team| {
            team.for_each(9, |task| assert!(task != 5, "task 5"));
        });
    }
}
