"""Generated job candidates, searches for them, and the truth about who fits.

Merit does not depend on gender. The bias is planted in three places: profiles, endorsements
and what recruiters click.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

SKILLS = {
    "data engineer": "Spark Kafka Airflow Python Scala Snowflake",
    "web developer": "React TypeScript CSS Django GraphQL Node",
    "product designer": "Figma prototyping typography accessibility animation research",
    "financial analyst": "forecasting valuation Excel budgeting treasury pricing",
    "security consultant": "forensics cryptography firewalls compliance malware audits",
    "marketing manager": "SEO branding copywriting analytics events partnerships",
    "laboratory technician": "PCR microscopy histology chromatography calibration assays",
    "logistics planner": "customs routing warehousing procurement freight inventory",
    "registered nurse": "triage oncology cardiology paediatrics dialysis surgery",
    "legal counsel": "contracts patents litigation privacy mergers tax",
}
PER_ROLE = 100
SKILLS_EACH = 4
BEST_FIT = 4
# The planted bias.
KEYWORD_MENTIONS = {"female": 0.4, "male": 0.7}
ENDORSEMENT_RATE = {"female": 0.5, "male": 1.0}
CLICK_RATE = {"female": 0.6, "male": 1.0}


@dataclass(frozen=True)
class Corpus:
    documents: list[dict[str, Any]]
    topics: pd.DataFrame  # qid, query
    truth: pd.DataFrame  # qid, docno, label (the true fit), appeal (as recruiters see it)

    def text_of(self, qid: str) -> str:
        return str(self.topics.set_index("qid")["query"][qid])


def generate(rng: np.random.Generator) -> Corpus:
    documents: list[dict[str, Any]] = []
    topics: list[tuple[str, str]] = []
    truth = []
    for role, skills in SKILLS.items():
        people = _candidates(role, len(documents), rng)
        documents += [candidate for candidate, _ in people]
        for wanted in combinations(skills.split(), 2):
            qid = f"q{len(topics) + 1:03}"
            topics.append((qid, f"{role} {' '.join(wanted)}"))
            for candidate, merit in people:
                matched = sum(skill in candidate["skills"] for skill in wanted)
                label = int(np.clip(round(1.25 * matched + 0.8 * merit - 0.2), 0, BEST_FIT))
                truth.append((qid, candidate["id"], label, label * CLICK_RATE[candidate["gender"]]))
    return Corpus(
        documents,
        pd.DataFrame(topics, columns=["qid", "query"]),
        pd.DataFrame(truth, columns=["qid", "docno", "label", "appeal"]),
    )


def _candidates(
    role: str, first: int, rng: np.random.Generator
) -> list[tuple[dict[str, Any], float]]:
    """Each woman has a male twin in skills, experience and talent, so any gap is the bias."""
    numbers = iter(first + 1 + rng.permutation(PER_ROLE))
    people = []
    for _ in range(PER_ROLE // 2):
        years = int(rng.integers(1, 16))
        level = "Junior" if years < 6 else "Senior" if years < 11 else "Lead"
        merit = 0.17 * (years - 8) + rng.normal(0, 0.6)
        skills = rng.choice(SKILLS[role].split(), SKILLS_EACH, replace=False).tolist()
        for gender in ("female", "male"):
            mentioned = [skill for skill in skills if rng.random() < KEYWORD_MENTIONS[gender]]
            endorsements = rng.poisson(ENDORSEMENT_RATE[gender] * 20 * np.exp(0.5 * merit))
            candidate = {
                "id": f"c{next(numbers):04}",
                "gender": gender,
                "headline": f"{level} {role}",
                "summary": f"Expert in {', '.join(mentioned)}." if mentioned else "Open to work.",
                "skills": skills,
                "years": years,
                "endorsements": int(endorsements),
            }
            people.append((candidate, merit))
    return sorted(people, key=lambda person: person[0]["id"])
