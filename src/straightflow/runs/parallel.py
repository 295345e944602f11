"""The copies of a flow that training needs, sharded over the ranks if requested."""

from straightflow.models.flow_model import FlowModel
from straightflow.models.model import Model
from straightflow.runs.plan import Plan
from straightflow.runtime.sharding import gather_state_dict, shard_module


class FlowReplicas:
    """Splits ``model``'s flow into a live copy to train, and the average, which stays in ``model``.

    Attributes:
        template: Under FSDP, the unsharded flow on the CPU. A sharded module cannot be copied.
    """

    def __init__(self, plan: Plan, model: Model) -> None:
        self.plan = plan
        self.model = model
        self.template = model.flow.cpu() if plan.is_sharded else None
        self.live = model.flow if self.template is None else self.copy_average()
        model.flow = self.copy_average()

    def copy_average(self) -> FlowModel:
        if self.template is None:
            return self.model.flow.copy()
        flow = shard_module(self.template.copy(), self.plan.context.device)
        flow.is_sharded = True
        if self.model.flow is not self.template:
            flow.load_state_dict(self.model.flow.state_dict())
        return flow

    def gather_model(self) -> Model:
        """Return the average as a model that one rank can sample alone. All ranks call this."""
        if self.template is None:
            return self.model
        model = Model(self.model.spec, self.template.copy(), self.model.codec)
        model.conditioner = self.model.conditioner
        model.flow.load_state_dict(gather_state_dict(self.model.flow.state_dict()))
        return model.configure_device(self.plan.context).eval()

    def consolidate(self) -> None:
        """Give ``model`` an unsharded flow. A user's own network receives the averaged weights."""
        model, net = self.model, self.plan.net
        flow = self.template if net is None else model.spec.network.build_flow(model.spec, net)
        if flow is not None:
            flow.load_state_dict(gather_state_dict(model.flow.state_dict()))
            model.flow = flow
            model.configure_device(self.plan.context)
        model.eval()
