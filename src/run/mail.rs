//! Messages between the workers outside training, in a dataflow of their own.
//!
//! Those from one worker to another keep their order. Each is answered before the next of its kind
//! is sent, or is followed by a step that needs the receiver, so only a few ever wait.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use timely::ExchangeData;
use timely::dataflow::InputHandleVec;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Operator;
use timely::worker::Worker;

pub(super) struct Mail<M: ExchangeData + Clone> {
    outbox: InputHandleVec<u64, (usize, M)>,
    inbox: Rc<RefCell<VecDeque<M>>>,
}

impl<M: ExchangeData + Clone> Mail<M> {
    /// Every worker must call this at the same point.
    pub(super) fn new(worker: &mut Worker) -> Self {
        let mut mail = Self { outbox: InputHandleVec::new(), inbox: Rc::default() };
        let inbox = mail.inbox.clone();
        worker.dataflow::<u64, _, _>(|scope| {
            let to_receiver = Exchange::new(|(to, _): &(usize, M)| *to as u64);
            mail.outbox.to_stream(scope).sink(to_receiver, "Mail", move |(input, _)| {
                input.for_each(|_, letters| inbox.borrow_mut().extend(letters.drain(..).map(|(_, one)| one)));
            });
        });
        mail
    }

    /// It leaves when the worker is next stepped.
    pub(super) fn send(&mut self, to: impl IntoIterator<Item = usize>, message: M) {
        self.outbox.send_batch(&mut to.into_iter().map(|to| (to, message.clone())).collect());
        // Only a new time flushes the exchange.
        self.outbox.advance_to(self.outbox.time() + 1);
    }

    pub(super) fn receive(&self) -> Option<M> {
        self.inbox.borrow_mut().pop_front()
    }
}
